package com.streamflow.client;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.*;

import com.streamflow.ingest.IngestException;
import com.streamflow.ingest.IngestException.Kind;
import com.streamflow.ingest.IntegrationClient;
import com.streamflow.ingest.Invocation;
import com.streamflow.ingest.InvocationMetadata;
import com.streamflow.ingest.Producer;
import com.streamflow.ingest.ProducerNotReadyException;
import com.streamflow.ingest.proto.DeduplicationMode;
import com.streamflow.ingest.proto.ErrorKind;
import io.grpc.Status;
import java.time.Duration;
import java.time.Instant;
import java.util.ConcurrentModificationException;
import java.util.List;
import java.util.Map;
import java.util.OptionalLong;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLong;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.RegisterExtension;

/** What the ingestion client does with windows, silences and errors that a test dictates. */
class IngestProtocolTest {
  @RegisterExtension final ScriptedIngestServer server = new ScriptedIngestServer();

  private static Invocation sized(int bytes) {
    return Invocation.create().setBody(new byte[bytes]);
  }

  static IngestException failure(Future<?> future) {
    return (IngestException) assertThrows(ExecutionException.class, future::get).getCause();
  }

  private static void assertPending(Future<?> future) {
    assertThrows(TimeoutException.class, () -> future.get(200, MILLISECONDS));
  }

  @Test
  void aSendCompletesOnWriteAndAFullWindowHoldsTheNext() throws Exception {
    try (var client = server.client().build();
        var producer = client.newProducer()) {
      var call = server.accept();
      assertEquals(-1, producer.lastSentOffset());
      assertEquals(-1, producer.waitAcknowledged().get());
      assertEquals(0, producer.send(sized(40_000)).get());
      assertThrows(ProducerNotReadyException.class, () -> producer.trySend(sized(1)));
      assertEquals(0, producer.lastSentOffset());
      var held = producer.send(sized(1));
      var ready = producer.waitReady();
      int overdraft = call.next().getSerializedSize() - 32_768;
      call.grant(overdraft);
      assertPending(held);
      assertTrue(call.requests.isEmpty());
      call.grant(1);
      assertEquals(1, held.get());
      assertPending(ready);
      call.grant(100);
      ready.get();
      assertEquals(2, producer.trySend(sized(1)));
      assertEquals(List.of(1L, 2L), List.of(call.next().getOffset(), call.next().getOffset()));
      var all = producer.waitAcknowledged();
      call.acknowledge(1);
      assertEquals(1, producer.waitAcknowledged(0).get());
      assertPending(all);
      call.acknowledge(2);
      assertEquals(2, all.get());
    }
  }

  @Test
  void everyFieldTravelsAndLaterChangesAlterNoResend() throws Exception {
    var defaults = InvocationMetadata.create().setServiceName("s").putHeader("a", "1");
    try (var client = server.client().authToken("secret\n").integration("app", "2").build();
        var producer = client.newProducer(defaults)) {
      defaults.setServiceName("changed");
      byte[] body = {1, 2};
      var invocation = producer.newInvocation().setBody(body).setServiceName("t").setKey("k");
      invocation.setHandlerName("h").setScope("sc").setLimitKey("l").setIdempotencyKey("i");
      invocation.setTraceparent("tp").setTracestate("ts").putHeader("b", "2");
      long dueMs = System.currentTimeMillis() + 60_000;
      var sent = producer.send(invocation.setDelay(Duration.ofMinutes(1)));
      long dueMsMax = System.currentTimeMillis() + 60_000;
      body[0] = 9;
      invocation.setKey("changed").putHeader("b", "changed");
      sent.get();

      var call = server.accept();
      var got = call.next();
      assertEquals("Bearer secret", call.header("authorization"));
      assertEquals("app/2", call.start.getIntegration());
      assertEquals(DeduplicationMode.DISABLED, call.start.getDeduplicationMode());
      assertEquals("s", call.start.getDefaults().getService());
      assertEquals(Map.of("a", "1"), call.start.getDefaults().getHeadersMap());
      assertArrayEquals(new byte[] {1, 2}, got.getPayload().toByteArray());
      assertEquals(
          "t k h sc l i tp ts",
          String.join(
              " ",
              got.getService(),
              got.getKey(),
              got.getHandler(),
              got.getScope(),
              got.getLimitKey(),
              got.getIdempotencyKey(),
              got.getTraceparent(),
              got.getTracestate()));
      assertEquals(Map.of("b", "2"), got.getAdditionalHeadersMap());
      assertTrue(dueMs <= got.getInvokeTimeTsMs() && got.getInvokeTimeTsMs() <= dueMsMax);

      call.end(Status.UNAVAILABLE);
      var again = server.accept();
      assertEquals(call.start, again.start);
      assertEquals(got, again.next());
      assertNotNull(call.header("streamflow-affinity"));
      assertEquals(call.header("streamflow-affinity"), again.header("streamflow-affinity"));
      producer.send(invocation.setInvokeTime(Instant.ofEpochMilli(77))).get();
      assertEquals(77, again.next().getInvokeTimeTsMs());
      again.acknowledge(1);
    }
  }

  @Test
  void passingErrorsResendOnlyWhatIsUnacknowledged() throws Exception {
    try (var client = server.client().build();
        var producer = client.newExactlyOnceProducer("p")) {
      for (long offset : new long[] {3, 7, 9}) {
        producer.send(offset, sized(1)).get();
      }
      assertThrows(IllegalArgumentException.class, () -> producer.send(9, sized(1)));
      assertThrows(IllegalArgumentException.class, () -> producer.trySend(-1, sized(1)));
      var call = server.accept();
      assertEquals(3, call.next().getOffset());
      call.acknowledge(3);
      for (var kind : List.of(ErrorKind.ERROR_KIND_SHUTTING_DOWN, ErrorKind.ERROR_KIND_UNKNOWN)) {
        call.refuse(kind, 7);
        call = server.accept();
        assertEquals(List.of(7L, 9L), List.of(call.next().getOffset(), call.next().getOffset()));
      }
      call.acknowledge(9);
      assertEquals(9, producer.waitAcknowledged(8).get());
    }
  }

  @Test
  void anIdleProducerStaysAwayYetKeepsTheRoomThatItReported() throws Exception {
    try (var client = server.client().build();
        var producer = client.newExactlyOnceProducer("p")) {
      producer.waitReady().get();
      server.accept().end(Status.UNAVAILABLE);
      assertNull(server.calls.poll(300, MILLISECONDS));
      producer.trySend(5, sized(1));
      var call = server.accept();
      call.acknowledge(call.next().getOffset());
      assertEquals(5, producer.waitAcknowledged().get());
    }
  }

  @Test
  void aFatalErrorReachesEveryFutureAndClose() throws Exception {
    try (var client = server.client().build()) {
      var producer = client.newProducer();
      producer.send(sized(1)).get();
      producer.send(sized(40_000)).get();
      var futures =
          List.of(producer.send(sized(1)), producer.waitReady(), producer.waitAcknowledged());
      var call = server.accept();
      call.acknowledge(call.next().getOffset());
      call.refuse(ErrorKind.ERROR_KIND_NOT_FOUND, 1);
      for (var future : futures) {
        assertEquals(Kind.NOT_FOUND, failure(future).kind());
        assertEquals(OptionalLong.of(1), failure(future).offset());
        assertEquals("NOT_FOUND at offset 1: no", failure(future).getMessage());
      }
      assertEquals(0, producer.waitAcknowledged(0).get());
      assertEquals(Kind.NOT_FOUND, failure(producer.send(sized(1))).kind());
      assertThrows(IngestException.class, () -> producer.trySend(sized(1)));
      var lost = assertThrows(IngestException.class, producer::close);
      assertTrue(lost.getMessage().startsWith("3 record(s) after offset 0"), lost.getMessage());
      assertTrue(server.calls.isEmpty());

      var other = client.newProducer();
      server.accept().end(Status.UNAUTHENTICATED);
      assertEquals(Kind.REJECTED, failure(other.waitAcknowledged(0)).kind());
    }
  }

  @Test
  void aSilentServerTimesOutDeliveryAndClose() throws Exception {
    try (var client = server.client().deliveryTimeout(Duration.ofMillis(300)).build()) {
      var producer = client.newProducer();
      producer.send(sized(1));
      assertEquals(Kind.TIMED_OUT, failure(producer.waitAcknowledged()).kind());
      assertThrows(IngestException.class, producer::close);
    }
    var client = server.client().closeTimeout(Duration.ofMillis(100)).build();
    var producer = client.newProducer();
    producer.send(sized(1)).get();
    var acknowledged = producer.waitAcknowledged();
    assertEquals(Kind.TIMED_OUT, assertThrows(IngestException.class, client::close).kind());
    assertEquals(Kind.TIMED_OUT, failure(acknowledged).kind());
    assertThrows(IllegalStateException.class, () -> producer.send(sized(1)));
    assertThrows(IllegalStateException.class, client::newProducer);
    producer.close();
    client.close();
  }

  @Test
  void theBufferBoundsWhatAGenerousWindowWouldLetThrough() throws Exception {
    try (var client = server.client().bufferBytesMax(1_000).build();
        var producer = client.newProducer()) {
      var call = server.accept();
      producer.send(sized(2_000)).get();
      var held = producer.send(sized(2_000));
      assertThrows(ProducerNotReadyException.class, () -> producer.send(sized(1)));
      assertPending(held);
      call.acknowledge(call.next().getOffset());
      call.acknowledge(call.next().getOffset());
      assertEquals(1, producer.waitAcknowledged().get());
    }
  }

  @Test
  void aDefaultIdempotencyKeyGoesToEachTargetOnce() throws Exception {
    var defaults = InvocationMetadata.create().setKey("a").setIdempotencyKey("event");
    try (var client = server.client().build();
        var producer = client.newProducer(defaults)) {
      producer.send(sized(1)).get();
      assertThrows(IllegalArgumentException.class, () -> producer.send(sized(1).setKey("a")));
      producer.send(sized(1).setKey("b")).get();
      producer.send(sized(1).setIdempotencyKey("own")).get();
      var call = server.accept();
      for (String key : List.of("event", "event", "own")) {
        assertEquals(key, call.next().getIdempotencyKey());
      }
      call.acknowledge(2);
    }
  }

  private static CompletableFuture<Long> chain(Producer producer, long last) {
    return producer
        .send(sized(0))
        .thenCompose(
            offset -> {
              assertTrue(
                  offset % 100 != 0 || Thread.currentThread().getStackTrace().length < 1_000);
              return offset == last
                  ? CompletableFuture.completedFuture(offset)
                  : chain(producer, last);
            });
  }

  @Test
  void callbacksCanChainSendsAndBlock() throws Exception {
    try (var client = server.client().build();
        var producer = client.newProducer()) {
      var call = server.accept();
      call.grant(1 << 30);
      assertEquals(50_000, chain(producer, 50_000).get());
      while (call.next().getOffset() < 50_000) {}
      var second = producer.waitAcknowledged(50_000);
      var isBlocking = new CompletableFuture<Void>();
      var first =
          producer
              .waitAcknowledged(0)
              .thenApply(
                  offset -> {
                    isBlocking.complete(null);
                    return second.join();
                  });
      call.acknowledge(0);
      isBlocking.get();
      call.acknowledge(50_000);
      assertEquals(50_000, first.get());
    }
  }

  @Test
  void overlappingCallsFailFastAndLeaveNoTrace() throws Exception {
    try (var client = server.client().build();
        var producer = client.newProducer()) {
      var call = server.accept();
      call.grant(1 << 30);
      var isCaught = new AtomicBoolean();
      var taken = new AtomicLong();
      Runnable sender =
          () -> {
            try {
              while (!isCaught.get() && taken.get() < 1_000_000) {
                producer.send(sized(0)).join();
                taken.incrementAndGet();
              }
            } catch (ConcurrentModificationException overlap) {
              isCaught.set(true);
            }
          };
      Thread other = new Thread(sender);
      other.start();
      sender.run();
      other.join();
      assertTrue(isCaught.get());
      assertEquals(taken.get() - 1, producer.lastSentOffset());
      for (long offset = 0; offset < taken.get(); offset++) {
        assertEquals(offset, call.next().getOffset());
      }
      call.acknowledge(taken.get() - 1);
    }
  }

  @Test
  void badArgumentsAreRefusedAtOnce() {
    for (String url : List.of("127.0.0.1:1", "ftp://127.0.0.1", "http://127.0.0.1/api", "")) {
      assertThrows(IllegalArgumentException.class, () -> IntegrationClient.builder(url), url);
    }
    assertThrows(IllegalArgumentException.class, () -> sized(0).setDelay(Duration.ofDays(-1)));
    assertThrows(IllegalArgumentException.class, () -> sized(0).setInvokeTime(Instant.MAX));
    try (var client = server.client().build();
        var producer = client.newProducer()) {
      assertThrows(IllegalArgumentException.class, () -> client.newExactlyOnceProducer(""));
      assertThrows(
          IllegalArgumentException.class, () -> client.newExactlyOnceProducer("é".repeat(129)));
      assertThrows(IllegalArgumentException.class, () -> producer.send(sized(33 << 20)));
      assertEquals(-1, producer.lastSentOffset());
    }
  }
}
