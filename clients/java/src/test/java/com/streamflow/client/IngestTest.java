package com.streamflow.client;

import static com.streamflow.client.IngestProtocolTest.failure;
import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.*;

import com.streamflow.common.model.Header;
import com.streamflow.common.model.Message;
import com.streamflow.ingest.ExactlyOnceProducer;
import com.streamflow.ingest.IngestException;
import com.streamflow.ingest.IngestException.Kind;
import com.streamflow.ingest.IntegrationClient;
import com.streamflow.ingest.Invocation;
import com.streamflow.ingest.InvocationMetadata;
import com.streamflow.ingest.Producer;
import com.streamflow.ingest.ProducerNotReadyException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.OptionalLong;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.RegisterExtension;

/** The ingestion client against a real broker. */
@SuppressWarnings("try")
class IngestTest {
  private static final String DEFAULT_TOPIC = "invocations";

  @RegisterExtension final Broker broker = new Broker();

  private IntegrationClient client() {
    return IntegrationClient.builder(broker.url()).build();
  }

  private static InvocationMetadata to(String topic) {
    return InvocationMetadata.create().setServiceName(topic);
  }

  private static Invocation text(Object value) {
    return Invocation.create().setBody(value.toString().getBytes(UTF_8));
  }

  private static List<String> numbers(int count) {
    return IntStream.range(0, count).mapToObj(Integer::toString).toList();
  }

  /** At least {@code count} records, and then whatever else is there. */
  private List<Message> read(String topic, int count) throws Exception {
    try (var consumer = broker.consumer(null)) {
      for (int partition = 0; partition < 3; partition++) {
        consumer.subscribe(topic, partition);
      }
      List<Message> messages = new ArrayList<>(Broker.read(consumer, count));
      while (messages.addAll(consumer.poll(10_000))) {}
      return messages;
    }
  }

  private List<String> values(String topic, int count) throws Exception {
    return read(topic, count).stream().map(Message::getValue).toList();
  }

  @Test
  void recordsWithOnlyABodyReachTheDefaultTopicInOrder() throws Exception {
    List<byte[]> payloads = numbers(5_000).stream().map(text -> text.getBytes(UTF_8)).toList();
    try (IntegrationClient client = IntegrationClient.builder(broker.url()).build();
        Producer producer = client.newProducer()) {
      for (byte[] payload : payloads) {
        long offset = producer.send(producer.newInvocation().setBody(payload)).get();
        assertSame(payload, payloads.get((int) offset));
      }
      producer.waitAcknowledged().get();
    }
    assertEquals(numbers(5_000), values(DEFAULT_TOPIC, 5_000));
  }

  @Test
  void invocationsOverrideDefaultsAndClosingTheClientDeliversThem() throws Exception {
    try (var client = client()) {
      Producer producer =
          client.newProducer(
              client.newInvocationMetadata().setServiceName("Greeter").setHandlerName("greet"));
      producer.send(text("hello").setKey("ann").putHeader("lang", "en"));
      producer.send(text("bye").setServiceName("Other").setHandlerName("wave"));
    }
    Message hello = read("Greeter", 1).get(0);
    assertEquals("ann hello", hello.getKey() + " " + hello.getValue());
    assertTrue(hello.getHeaders().contains(Header.of("lang", "en")));
    assertTrue(hello.getHeaders().contains(Header.of("streamflow-handler", "greet")));
    assertTrue(
        read("Other", 1).get(0).getHeaders().contains(Header.of("streamflow-handler", "wave")));
  }

  @Test
  void trySendSucceedsAfterWaitReady() throws Exception {
    try (var client = client();
        var producer = client.newProducer(to("t"))) {
      for (String number : numbers(50_000)) {
        Invocation invocation = text(number);
        try {
          producer.trySend(invocation);
        } catch (ProducerNotReadyException notReady) {
          producer.waitReady().get();
          producer.trySend(invocation);
        }
      }
    }
    assertEquals(numbers(50_000), values("t", 50_000));
  }

  @Test
  void aReplayFromAnOldCheckpointStoresEachRecordOnce() throws Exception {
    class Checkpoint {
      long stored;

      void store(long offset) {
        stored = offset;
      }
    }
    var checkpoint = new Checkpoint();
    for (int count : new int[] {10, 20}) {
      try (var client = client();
          ExactlyOnceProducer producer = client.newExactlyOnceProducer("slot", to("t"))) {
        for (String number : numbers(count)) {
          long lsn = 100 * Long.parseLong(number);
          byte[] payload = number.getBytes(UTF_8);
          producer.send(lsn, producer.newInvocation().setBody(payload)).get();
          long committed = producer.waitAcknowledged(lsn).get();
          checkpoint.store(committed);
          assertEquals(lsn, checkpoint.stored);
        }
      }
    }
    assertEquals(numbers(20), values("t", 20));
  }

  private interface Sender {
    void send(int number) throws Exception;
  }

  /** Sends numbers until the broker has been killed three times in mid-flow. Returns how many. */
  private int sendThroughKills(Sender sender) throws Exception {
    var sent = new AtomicLong();
    var isOver = new AtomicBoolean();
    var sending =
        new FutureTask<Void>(
            () -> {
              while (!isOver.get()) {
                sender.send((int) sent.get());
                sent.incrementAndGet();
              }
              return null;
            });
    new Thread(sending).start();
    try {
      for (int kill = 0; kill < 3; kill++) {
        long target = sent.get() + 20_000;
        Broker.await("records flow", () -> sent.get() > target || sending.isDone());
        broker.kill();
        broker.start();
      }
    } finally {
      isOver.set(true);
    }
    sending.get();
    return (int) sent.get();
  }

  private static Invocation padded(int number) {
    return text(number).putHeader("padding", "x".repeat(200));
  }

  @Test
  void killsLoseNothing() throws Exception {
    int count;
    try (var client = client();
        var producer = client.newProducer(to("t"))) {
      count = sendThroughKills(number -> producer.send(padded(number)).get());
    }
    assertIterableEquals(numbers(count), values("t", count).stream().distinct().toList());
  }

  @Test
  void killsNeitherLoseNorRepeatExactlyOnceRecords() throws Exception {
    int count;
    try (var client = client();
        var producer = client.newExactlyOnceProducer("p", to("t"))) {
      count =
          sendThroughKills(
              number -> producer.send(number, padded(number).setKey("k" + number % 7)).get());
    }
    int[] next = IntStream.range(0, 7).toArray();
    List<String> values = values("t", count);
    for (String value : values) {
      int number = Integer.parseInt(value);
      assertEquals(next[number % 7], number);
      next[number % 7] += 7;
    }
    assertEquals(count, values.size());
  }

  @Test
  void aNewerProducerFencesTheOlder() throws Exception {
    try (var client = client()) {
      var older = client.newExactlyOnceProducer("p", to("t"));
      older.send(0, text(0)).get();
      older.waitAcknowledged().get();
      try (var newer = client.newExactlyOnceProducer("p", to("t"))) {
        assertEquals(Kind.GO_AWAY, failure(older.waitAcknowledged(1)).kind());
        assertEquals(Kind.GO_AWAY, failure(older.send(1, text("stale"))).kind());
        newer.send(0, text(0)).get();
        newer.send(1, text(1)).get();
      }
      assertEquals(Kind.GO_AWAY, assertThrows(IngestException.class, older::close).kind());
    }
    assertEquals(numbers(2), values("t", 2));
  }

  @Test
  void aRefusalNamesItsRecordAndKeepsWhatWasAcknowledged() throws Exception {
    try (var client = client()) {
      var producer = client.newProducer(to("t"));
      producer.send(text(0)).get();
      producer.waitAcknowledged().get();
      producer.send(text(1).setLimitKey("without-scope")).get();
      IngestException refusal = failure(producer.waitAcknowledged());
      assertEquals(Kind.BAD_REQUEST, refusal.kind());
      assertEquals(OptionalLong.of(1), refusal.offset());
      assertTrue(refusal.getMessage().contains("scope"), refusal.getMessage());
      assertThrows(IngestException.class, producer::close);
    }
    assertEquals(numbers(1), values("t", 1));
  }

  @Test
  void aBrokerThatStaysAwayTimesOutWithTheCause() throws Exception {
    broker.kill();
    var builder = IntegrationClient.builder(broker.url()).deliveryTimeout(Duration.ofSeconds(3));
    try (var client = builder.build()) {
      var producer = client.newProducer();
      IngestException failure = failure(producer.send(text(0)));
      assertEquals(Kind.TIMED_OUT, failure.kind());
      assertTrue(failure.getMessage().contains("UNAVAILABLE"), failure.getMessage());
      assertThrows(IngestException.class, producer::close);
    }
  }

  @Test
  void idempotencyKeysDropRepeatsAndDelaysHoldRecordsBack() throws Exception {
    try (var client = client();
        var producer = client.newProducer(to("t").setKey("k"))) {
      producer.waitReady().get();
      producer.send(text("late").setDelay(Duration.ofSeconds(3))).get();
      producer.send(text("first").setIdempotencyKey("i")).get();
      producer.send(text("repeat").setIdempotencyKey("i")).get();
    }
    assertEquals(List.of("first", "late"), values("t", 2));
  }
}
