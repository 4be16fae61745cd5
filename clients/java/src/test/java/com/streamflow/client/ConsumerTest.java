package com.streamflow.client;

import static com.streamflow.client.Broker.read;
import static java.time.Duration.ofMillis;
import static org.junit.jupiter.api.Assertions.*;

import com.streamflow.client.StreamFlowException.Kind;
import com.streamflow.client.consumer.ConsumerConfig;
import com.streamflow.client.consumer.RebalanceListener;
import com.streamflow.client.consumer.UnreadablePartitionException;
import com.streamflow.common.model.TopicPartition;
import java.time.Duration;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.FutureTask;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.RegisterExtension;

@SuppressWarnings("try")
class ConsumerTest {
  @RegisterExtension final Broker broker = new Broker();

  private long resumeOffset(String group) throws Exception {
    try (var consumer = broker.consumer(group)) {
      consumer.subscribe("t", 0);
      return consumer.position("t", 0);
    }
  }

  @Test
  void onlyWhatPollReturnedIsCommittedAndOnlyWhenAsked() throws Exception {
    broker.fill("t", 100);
    try (var consumer = broker.consumer("g")) {
      consumer.subscribe("t", 0);
      read(consumer, 10);
      consumer.commitSync();
      read(consumer, 5);
      assertEquals(10, resumeOffset("g"));
      consumer.commitAsync();
      read(consumer, 5);
      consumer.seek("t", 0, 90);
      consumer.commitSync();
      assertEquals("90", read(consumer, 1).get(0).getValue());
    }
    broker.kill();
    broker.start();
    assertEquals(15, resumeOffset("g"));
    assertEquals(0, resumeOffset("other"));
  }

  @Test
  void readingGoesOnAcrossARestartAndASeekEndsAWaitingFetch() throws Exception {
    broker.fill("t", 10);
    try (var consumer = broker.consumer(null)) {
      consumer.subscribe("t", 0);
      read(consumer, 10);
      broker.kill();
      assertEquals(List.of(), consumer.poll(1, ofMillis(100)));
      broker.start();
      broker.produceLines("t", "k:late\n");
      assertEquals(10, read(consumer, 1).get(0).getOffset());
      consumer.seekToStart("t", 0);
      assertEquals("0", read(consumer, 1).get(0).getValue());
      consumer.seekToEnd("t", 0);
      assertEquals(List.of(), consumer.poll(1, Duration.ZERO));
      assertEquals(11, consumer.position("t", 0));
    }
  }

  @Test
  void anOffsetOutOfRangeIsAnErrorUnlessTheStartIsWanted() throws Exception {
    broker.fill("t", 3);
    broker.fill("u", 3);
    try (var consumer = broker.consumer(null)) {
      consumer.subscribe("t", 0);
      consumer.subscribe("u", 0);
      consumer.seek("t", 0, 50);
      var failure = assertThrows(UnreadablePartitionException.class, () -> read(consumer, 1));
      assertEquals(ErrorCode.OFFSET_OUT_OF_RANGE, failure.code());
      assertEquals(50, failure.offset());
      assertEquals("u", read(consumer, 3).get(2).getTopic());
      assertThrows(UnreadablePartitionException.class, () -> read(consumer, 1));
    }
    try (var consumer =
        Broker.consumer(broker.port, null, ConsumerConfig.DEFAULT.withRestartOutOfRange(true))) {
      consumer.subscribe("t", 0);
      consumer.seek("t", 0, 50);
      assertEquals(0, read(consumer, 1).get(0).getOffset());
    }
  }

  @Test
  void aFailedBackgroundCommitAndALongOutageReachTheCaller() throws Exception {
    broker.fill("t", 1);
    var consumer =
        Broker.consumer(broker.port, "g", ConsumerConfig.DEFAULT.withRetryTimeout(ofMillis(200)));
    consumer.subscribe("t", 0);
    read(consumer, 1);
    try (var member = broker.consumer("g")) {
      member.subscribe("t");
      read(member, 1);
      consumer.commitAsync();
      assertEquals(
          ErrorCode.REJOIN_GROUP,
          assertThrows(StreamFlowException.class, () -> read(consumer, 1)).code());
    }
    broker.kill();
    assertEquals(
        Kind.TIMED_OUT, assertThrows(StreamFlowException.class, () -> read(consumer, 1)).kind());
    consumer.commitAsync();
    assertTrue(
        assertThrows(StreamFlowException.class, consumer::close)
            .getMessage()
            .startsWith("the commit failed"));
  }

  @Test
  void misuseIsNamed() throws Exception {
    broker.fill("t", 1);
    try (var consumer = broker.consumer(null)) {
      assertThrows(IllegalStateException.class, () -> consumer.poll(1));
      assertThrows(IllegalStateException.class, () -> consumer.subscribe("t"));
      assertThrows(IllegalStateException.class, consumer::commitSync);
      assertEquals(
          ErrorCode.UNKNOWN_TOPIC_OR_PARTITION,
          assertThrows(StreamFlowException.class, () -> consumer.subscribe("t", 1)).code());
    }
  }

  @Test
  void closeFromAnotherThreadEndsAWaitingPoll() throws Exception {
    var consumer = broker.consumer("g");
    CountDownLatch joined = new CountDownLatch(1);
    consumer.subscribe(
        List.of("absent"),
        new RebalanceListener() {
          @Override
          public void onAssigned(Set<TopicPartition> held) {
            joined.countDown();
          }
        });
    var polling = new FutureTask<>(() -> consumer.poll(1, Duration.ofSeconds(Long.MAX_VALUE)));
    new Thread(polling).start();
    joined.await();
    consumer.close();
    assertEquals(List.of(), polling.get());
  }
}
