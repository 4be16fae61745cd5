package com.streamflow.client;

import static com.streamflow.client.Broker.await;
import static com.streamflow.client.Broker.read;
import static java.time.Duration.ofMillis;
import static org.junit.jupiter.api.Assertions.*;

import com.streamflow.client.consumer.ConsumerConfig;
import com.streamflow.client.consumer.RebalanceListener;
import com.streamflow.client.consumer.StreamFlowConsumer;
import com.streamflow.client.producer.StreamFlowProducer;
import com.streamflow.common.model.Message;
import com.streamflow.common.model.TopicPartition;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLongArray;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.RegisterExtension;

@SuppressWarnings("try")
class GroupTest {
  private static final int PARTITIONS = 6;
  private static final ConsumerConfig BRIEF =
      ConsumerConfig.DEFAULT.withSessionTimeout(ofMillis(2_000));

  @RegisterExtension final Broker broker = new Broker();

  private final Set<String> seen = ConcurrentHashMap.newKeySet();
  private final AtomicInteger deliveries = new AtomicInteger();
  private final AtomicLongArray committed = new AtomicLongArray(PARTITIONS);

  /** Polls on its own thread, and checks each record against the whole group's commits. */
  private final class Member implements RebalanceListener {
    private final StreamFlowConsumer consumer;
    private final Map<Integer, Long> uncommitted = new HashMap<>();
    private final FutureTask<Void> task = new FutureTask<>(this::run);
    private volatile int heldCount;
    private volatile boolean isStopping;

    Member(int port, ConsumerConfig config) throws Exception {
      consumer = Broker.consumer(port, "g", config);
      consumer.subscribe(List.of("t"), this);
      Thread thread = new Thread(task);
      thread.setDaemon(true);
      thread.start();
    }

    private Void run() throws Exception {
      try (consumer) {
        for (int round = 0; !isStopping; round++) {
          for (Message message : consumer.poll(50, ofMillis(20))) {
            assertTrue(
                message.getOffset() >= committed.get(message.getPartition()),
                "the " + message + " is committed");
            uncommitted.put(message.getPartition(), message.getOffset() + 1);
            deliveries.incrementAndGet();
            seen.add(message.getValue());
          }
          if (round % 10 == 0) {
            commit();
          }
        }
        commit();
      }
      return null;
    }

    private void commit() throws Exception {
      consumer.commitSync();
      uncommitted.forEach((number, end) -> committed.accumulateAndGet(number, end, Math::max));
      uncommitted.clear();
    }

    @Override
    public void beforeRejoin(Set<TopicPartition> held) throws Exception {
      commit();
    }

    @Override
    public void onAssigned(Set<TopicPartition> held) {
      heldCount = held.size();
    }

    boolean holds(int count) throws Exception {
      if (task.isDone()) {
        task.get();
      }
      return heldCount == count;
    }

    void stop() throws Exception {
      isStopping = true;
      task.get();
    }
  }

  /** Sends records until the condition holds. */
  private void sendUntil(
      StreamFlowProducer producer, AtomicInteger sent, String what, Callable<Boolean> condition)
      throws Exception {
    await(
        what,
        () -> {
          for (int index = 0; index < 40; index++) {
            String value = "" + sent.getAndIncrement();
            producer.sendAsync("t", value, value);
          }
          return condition.call();
        });
  }

  @Test
  void membersThatJoinLeaveAndOutliveARestartGetEachRecordOnce() throws Exception {
    broker.topic("create t --partitions " + PARTITIONS);
    AtomicInteger sent = new AtomicInteger();
    try (var producer = broker.producer()) {
      Member a = new Member(broker.port, ConsumerConfig.DEFAULT);
      Member b = new Member(broker.port, ConsumerConfig.DEFAULT);
      sendUntil(producer, sent, "two share", () -> a.holds(3) && b.holds(3));
      Member c = new Member(broker.port, ConsumerConfig.DEFAULT);
      sendUntil(producer, sent, "three share", () -> a.holds(2) && b.holds(2) && c.holds(2));
      broker.kill();
      broker.start();
      a.stop();
      sendUntil(producer, sent, "two are left", () -> b.holds(3) && c.holds(3));
      await("all is read", () -> b.holds(3) && c.holds(3) && seen.size() == sent.get());
      b.stop();
      c.stop();
    }
    assertEquals(sent.get(), deliveries.get());
  }

  @Test
  void aMemberThatFallsSilentLosesItsPartitionsAndNoRecordIsMissed() throws Exception {
    broker.topic("create t --partitions " + PARTITIONS);
    AtomicInteger sent = new AtomicInteger();
    try (var producer = broker.producer();
        var relay = new Relay(broker.port)) {
      Member a = new Member(broker.port, ConsumerConfig.DEFAULT);
      Member b = new Member(broker.port, ConsumerConfig.DEFAULT);
      Member silent = new Member(relay.port(), BRIEF.withRetryTimeout(ofMillis(100)));
      sendUntil(producer, sent, "three share", () -> a.holds(2) && b.holds(2) && silent.holds(2));
      relay.isCut = true;
      sendUntil(producer, sent, "two are left", () -> a.holds(3) && b.holds(3));
      await("all is read", () -> a.holds(3) && b.holds(3) && seen.size() == sent.get());
      assertInstanceOf(
          StreamFlowException.class, assertThrows(Exception.class, silent::stop).getCause());
      a.stop();
      b.stop();
    }
  }

  @Test
  void bufferedRecordsAreWithheldOnceTheSessionMayHaveExpired() throws Exception {
    broker.fill("t", 100);
    List<TopicPartition> lost = new ArrayList<>();
    try (var relay = new Relay(broker.port);
        var stale = Broker.consumer(relay.port(), "g", BRIEF)) {
      stale.subscribe(
          List.of("t"),
          new RebalanceListener() {
            @Override
            public void onLost(Set<TopicPartition> partitions) {
              lost.addAll(partitions);
            }
          });
      read(stale, 1);
      relay.isCut = true;
      try (var successor = broker.consumer("g")) {
        successor.subscribe("t");
        assertEquals(0, read(successor, 60).get(0).getOffset());
        successor.commitSync();
      }
      assertEquals(List.of(), stale.poll(10, ofMillis(100)));
      relay.isCut = false;
      assertEquals(60, read(stale, 1).get(0).getOffset());
      assertEquals(List.of(new TopicPartition("t", 0)), lost);
    }
  }

  @Test
  void heartbeatsGoOnWhileAFetchWaitsAndTheCallerIsBusy() throws Exception {
    broker.fill("t", 1);
    try (var consumer = Broker.consumer(broker.port, "g", BRIEF)) {
      consumer.subscribe("t");
      read(consumer, 1);
      Thread.sleep(3_000);
      assertDoesNotThrow(consumer::commitSync);
    }
  }

  @Test
  void aListenersFailureReachesThePollAndTheJoinStillHappens() throws Exception {
    broker.fill("t", 1);
    try (var consumer = broker.consumer("g")) {
      consumer.subscribe(
          List.of("t", "later"),
          new RebalanceListener() {
            @Override
            public void beforeRejoin(Set<TopicPartition> held) {
              throw new ArithmeticException();
            }
          });
      read(consumer, 1);
      broker.topic("create later --partitions 2");
      assertThrows(ArithmeticException.class, () -> read(consumer, 1));
      assertEquals(3, consumer.assignment().size());
      assertEquals(1, consumer.position("t", 0));
    }
  }
}
