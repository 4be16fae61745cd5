package com.streamflow.client;

import static com.streamflow.client.Broker.await;
import static com.streamflow.client.Broker.read;
import static java.time.Duration.ofMillis;
import static org.junit.jupiter.api.Assertions.*;

import com.streamflow.client.StreamFlowException.Kind;
import com.streamflow.client.producer.ProducerConfig;
import com.streamflow.client.producer.ProducerRecord;
import com.streamflow.client.producer.RecordMetadata;
import com.streamflow.common.model.Header;
import com.streamflow.common.model.Message;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Random;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.RegisterExtension;

@SuppressWarnings("try")
class ProducerTest {
  @RegisterExtension final Broker broker = new Broker();

  private static StreamFlowException failureOf(CompletableFuture<?> future) {
    return (StreamFlowException) assertThrows(CompletionException.class, future::join).getCause();
  }

  private static <T> T unchecked(Callable<T> action) {
    try {
      return action.call();
    } catch (Exception failure) {
      throw new CompletionException(failure);
    }
  }

  @Test
  void textBytesNullsAndHeadersComeBackAsSent() throws Exception {
    broker.topic("create t --partitions 1");
    byte[] large = new byte[3 << 20];
    new Random(1).nextBytes(large);
    Header[] headers = {Header.of("é", "1"), new Header("é", null)};
    try (var producer = broker.producer();
        var consumer = broker.consumer(null)) {
      assertEquals(new RecordMetadata("t", 0, 0, 14), producer.send("t", "ké", "🍵"));
      producer.send("t", null, null);
      producer.send(
          ProducerRecord.ofBytes("t", new byte[0], large)
              .withHeaders(headers)
              .withTimestampMs(4_000_000_000_000L));
      consumer.subscribe("t", 0);
      List<Message> messages = read(consumer, 3);
      assertEquals("ké🍵", messages.get(0).getKey() + messages.get(0).getValue());
      assertNull(messages.get(1).getKey());
      assertNull(messages.get(1).getValue());
      assertEquals("", messages.get(2).getKey());
      assertArrayEquals(large, messages.get(2).getValueBytes());
      assertEquals(List.of(headers), messages.get(2).getHeaders());
      assertEquals(4_000_000_000_000L, messages.get(2).getTimestamp());
    }
  }

  @Test
  void keysGoWhereTheRustClientPutsThemAndOtherRecordsTakeTurns() throws Exception {
    broker.topic("create t --partitions 7");
    StringBuilder lines = new StringBuilder();
    for (int index = 0; index < 60; index++) {
      lines.append("ü".repeat(index % 5)).append(index * 37).append(":v\n");
    }
    broker.produceLines("t", lines.toString());
    try (var producer = broker.producer();
        var consumer = broker.consumer("g")) {
      consumer.subscribe("t");
      for (Message message : read(consumer, 60)) {
        assertEquals(message.getPartition(), producer.send("t", message.getKey(), "").partition());
      }
      Set<Integer> used = new HashSet<>();
      for (int index = 0; index < 7; index++) {
        used.add(producer.send("t", null, "").partition());
      }
      assertEquals(7, used.size());
    }
  }

  /** Each record is stored once, in order, and where its future says. Values count from 0. */
  private void assertStoredOnce(List<CompletableFuture<RecordMetadata>> futures) throws Exception {
    try (var consumer = broker.consumer(null)) {
      for (int partition = 0; partition < 3; partition++) {
        consumer.subscribe("t", partition);
      }
      int[] last = {-1, -1, -1};
      for (Message message : read(consumer, futures.size())) {
        int index = Integer.parseInt(message.getValue());
        assertTrue(index > last[message.getPartition()]);
        last[message.getPartition()] = index;
        assertEquals(futures.get(index).join().partition(), message.getPartition());
        assertEquals(futures.get(index).join().offset(), message.getOffset());
      }
      assertEquals(List.of(), consumer.poll(1, ofMillis(200)));
    }
  }

  @Test
  void killsUnderLoadNeitherDuplicateNorReorder() throws Exception {
    List<CompletableFuture<RecordMetadata>> futures = new ArrayList<>();
    try (var producer =
        Broker.producer(broker.port, ProducerConfig.DEFAULT.withBatchBytesMax(4096))) {
      for (int index = 0; index < 200_000; index++) {
        futures.add(producer.sendAsync("t", "k" + index % 50, "" + index));
        if (index % 40_000 == 39_999) {
          futures.get(index - 30_000).join();
          broker.kill();
          broker.start();
        }
      }
    }
    assertTrue(futures.stream().allMatch(CompletableFuture::isDone));
    assertStoredOnce(futures);
  }

  @Test
  void lostAcknowledgementsNeitherDuplicateNorReorder() throws Exception {
    List<CompletableFuture<RecordMetadata>> futures = new ArrayList<>();
    try (var relay = new Relay(broker.port);
        var producer =
            Broker.producer(relay.port(), ProducerConfig.DEFAULT.withBatchBytesMax(1024))) {
      relay.replyBytesMax = 600;
      for (int index = 0; index < 20_000; index++) {
        futures.add(producer.sendAsync("t", "k" + index % 50, "" + index));
      }
    }
    assertStoredOnce(futures);
  }

  @Test
  void anOutageFillsTheBufferThenTimesOutAndTheProducerRecovers() throws Exception {
    var config =
        ProducerConfig.DEFAULT
            .withBufferBytesMax(10_000)
            .withBlockTimeout(ofMillis(1_000))
            .withDeliveryTimeout(ofMillis(3_000));
    broker.topic("create t --partitions 1");
    try (var producer = Broker.producer(broker.port, config)) {
      producer.send("t", null, "first");
      broker.kill();
      var buffered = producer.sendAsync("t", null, "x".repeat(6_000));
      var blocked = failureOf(producer.sendAsync("t", null, "x".repeat(6_000)));
      assertEquals(Kind.TIMED_OUT, blocked.kind());
      assertTrue(blocked.getMessage().contains("room in the producer's buffer"));
      assertTrue(failureOf(buffered).getMessage().contains("timed out: no connection"));
      assertThrows(StreamFlowException.class, producer::flush);
      broker.start();
      assertEquals(1, producer.send("t", null, "second").offset());
    }
  }

  @Test
  void aRecordWhoseAnswerNeverComesIsUnconfirmed() throws Exception {
    try (var relay = new Relay(broker.port);
        var producer =
            Broker.producer(
                relay.port(), ProducerConfig.DEFAULT.withDeliveryTimeout(ofMillis(2_000)))) {
      producer.send("t", "k", "first");
      relay.replyBytesMax = 0;
      var failure = assertThrows(StreamFlowException.class, () -> producer.send("t", "k", "lost"));
      assertEquals(Kind.UNCONFIRMED, failure.kind());
      relay.replyBytesMax = Long.MAX_VALUE;
      assertEquals(2, producer.send("t", "k", "third").offset());
    }
  }

  @Test
  void refusalsNameTheirCauseAndDoNotStopTheProducer() throws Exception {
    broker.topic(
        "create t --partitions 1 --config max.message.bytes=2000 --config cleanup.policy=compact");
    var producer = broker.producer();
    assertEquals(ErrorCode.INVALID_MESSAGE, failureOf(producer.sendAsync("a b", "k", "v")).code());
    assertEquals(
        ErrorCode.INVALID_MESSAGE_SIZE,
        failureOf(producer.sendAsync("t", "k", "v".repeat(2000))).code());
    assertEquals(
        ErrorCode.UNKNOWN_TOPIC_OR_PARTITION,
        failureOf(producer.sendAsync(ProducerRecord.of("t", "k", "v").withPartition(1))).code());
    for (int offset = 0; offset < 20; offset++) {
      assertEquals(Kind.REFUSED, failureOf(producer.sendAsync("t", null, "no key")).kind());
      assertEquals(offset, producer.send("t", "k", "v").offset());
    }
    broker.topic("delete t");
    assertEquals(0, producer.send(ProducerRecord.of("t", "k", "v").withPartition(0)).offset());
    assertEquals(
        ErrorCode.INVALID_MESSAGE, assertThrows(StreamFlowException.class, producer::close).code());
    assertEquals(Kind.STOPPED, failureOf(producer.sendAsync("t", "k", "v")).kind());
  }

  @Test
  void connectFailsWithoutABroker() throws Exception {
    broker.kill();
    assertEquals(Kind.CONNECTION, assertThrows(StreamFlowException.class, broker::producer).kind());
  }

  @Test
  void callbacksMaySendWaitFlushAndClose() throws Exception {
    var producer = broker.producer();
    producer.send("t", "k", "first");
    // With the broker away, no future completes before its callback is attached.
    broker.kill();
    AtomicInteger returned = new AtomicInteger();
    CountDownLatch overtaken = new CountDownLatch(1);
    var blocked =
        producer
            .sendAsync("t", "k", "v")
            .thenApply(
                sent ->
                    unchecked(
                        () -> {
                          overtaken.await();
                          return sent;
                        }));
    for (int index = 0; index < 300; index++) {
      producer
          .sendAsync("t", "k", "v")
          .thenApply(
              sent ->
                  unchecked(
                      () -> {
                        producer.sendAsync("t", "k", "nested").get();
                        producer.send("t", "k", "nested");
                        producer.flush();
                        return returned.incrementAndGet();
                      }));
    }
    var closed =
        producer
            .sendAsync("t", "k", "v")
            .thenApply(
                sent ->
                    unchecked(
                        () -> {
                          await("the other callbacks have returned", () -> returned.get() == 300);
                          overtaken.countDown();
                          producer.close();
                          return sent;
                        }));
    broker.start();
    assertEquals(302, closed.get().offset());
    assertEquals(1, blocked.get().offset());
    producer.close();
  }
}
