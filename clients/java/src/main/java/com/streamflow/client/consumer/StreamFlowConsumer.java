package com.streamflow.client.consumer;

import com.streamflow.client.ErrorCode;
import com.streamflow.client.StreamFlowException;
import com.streamflow.client.internal.Address;
import com.streamflow.client.internal.Time;
import com.streamflow.common.model.Message;
import com.streamflow.common.model.TopicPartition;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.TreeMap;
import java.util.concurrent.TimeUnit;

/**
 * Reads records, either from partitions that the caller picks or as a member of a group.
 *
 * <p>Nothing is committed unless the caller asks, and then only what {@code poll} has returned. Use
 * a consumer from one thread; another may {@link #close} it, which ends a waiting poll.
 *
 * <p>A method that is declared to throw {@code Exception} throws {@link StreamFlowException},
 * {@link InterruptedException}, or what a {@link RebalanceListener} threw.
 */
@SuppressWarnings("try") // close() can be interrupted.
public final class StreamFlowConsumer implements AutoCloseable {
  private static final Duration POLL_TIMEOUT = Duration.ofMillis(500);

  /** How soon a waiting poll notices a rebalance, a failed commit or a close. */
  private static final long WAIT_NANOS_MAX = 20_000_000;

  private final Address address;
  private final String group;
  private final ConsumerConfig config;
  private final Assignment assignment = new Assignment();
  private final Control control;
  private final Fetcher fetcher;

  /** Null unless the group picks the partitions. */
  private Membership membership;

  private boolean isConnected;
  private boolean isClosed;

  /** Set without the lock, which a waiting poll holds. */
  private volatile boolean isClosing;

  /** Makes a consumer with the default settings. With a null group, it cannot commit. */
  public StreamFlowConsumer(String host, int port, String consumerGroup) {
    this(host, port, consumerGroup, ConsumerConfig.DEFAULT);
  }

  /** Makes a consumer with the given settings. With a null group, it cannot commit. */
  public StreamFlowConsumer(String host, int port, String consumerGroup, ConsumerConfig config) {
    this.address = new Address(host, port);
    this.group = consumerGroup;
    this.config = Objects.requireNonNull(config, "config");
    control = new Control(address, group, config.retryTimeout());
    fetcher = new Fetcher(address, config, assignment);
  }

  /** Tries once to reach the broker. From then on, the consumer reconnects by itself. */
  public synchronized void connect() throws Exception {
    require(!isClosed, "the consumer is closed");
    control.link.connect();
    isConnected = true;
  }

  /**
   * Adds a partition, without joining the group. It is read from the group's committed offset, or
   * else from its start.
   */
  public synchronized void subscribe(String topic, int partition) throws Exception {
    requireOpen();
    require(membership == null, "the group picks this consumer's partitions");
    TopicPartition place = new TopicPartition(topic, partition);
    if (!assignment.has(place)) {
      control.resume(assignment, new TreeMap<>(Map.of(place, control.committed(place))));
    }
  }

  /** Like {@link #subscribe(Collection, RebalanceListener)}, without a listener. */
  public void subscribe(String... topics) throws Exception {
    subscribe(List.of(topics), new RebalanceListener() {});
  }

  /**
   * Shares the topics' partitions with the group's other members. The next poll joins the group. A
   * topic that does not exist yet is divided when it appears.
   */
  public synchronized void subscribe(Collection<String> topics, RebalanceListener listener)
      throws Exception {
    requireGroup();
    require(membership == null && assignment.isEmpty(), "the consumer has subscribed already");
    List<String> names = List.copyOf(topics);
    Objects.requireNonNull(listener, "listener");
    if (names.isEmpty()) {
      throw new IllegalArgumentException("name at least one topic");
    }
    membership =
        new Membership(
            Session.start(address, group, config), names, listener, config, control, assignment);
  }

  /** Like {@link #poll(int, Duration)}, with a timeout of 500 ms. */
  public List<Message> poll(int maxRecords) throws Exception {
    return poll(maxRecords, POLL_TIMEOUT);
  }

  /**
   * Returns up to {@code maxRecords} records as soon as there are any, or none after the timeout.
   * Opening a connection and joining the group can take it past the timeout.
   *
   * @throws UnreadablePartitionException for a damaged batch or an offset that is out of range,
   *     once the records before it have been returned
   */
  public synchronized List<Message> poll(int maxRecords, Duration timeout) throws Exception {
    requireOpen();
    require(membership != null || !assignment.isEmpty(), "call subscribe() first");
    Time.checkNotNegative("timeout", timeout);
    if (maxRecords < 1) {
      throw new IllegalArgumentException("maxRecords must be positive");
    }
    long deadlineNanos = Time.nowNanos() + Time.nanos(timeout);
    for (boolean hasWaited = false; !isClosing; hasWaited = true) {
      control.checkCommits();
      boolean mayRead = membership == null || membership.maintain();
      if (mayRead && assignment.hasFetched()) {
        List<Message> messages = take(maxRecords);
        if (!messages.isEmpty()) {
          return messages;
        }
      }
      long waitNanos = Math.min(deadlineNanos - Time.nowNanos(), WAIT_NANOS_MAX);
      if (waitNanos <= 0 && hasWaited) {
        break;
      } else if (!mayRead) {
        TimeUnit.NANOSECONDS.sleep(waitNanos);
      } else if (!assignment.hasFetched()) {
        fetcher.fetch(waitNanos);
      }
    }
    return new ArrayList<>();
  }

  private List<Message> take(int maxRecords) throws Exception {
    try {
      return assignment.take(maxRecords);
    } catch (UnreadablePartitionException failure) {
      if (!config.restartOutOfRange() || failure.code() != ErrorCode.OFFSET_OUT_OF_RANGE) {
        throw failure;
      }
      seekToStart(failure.topic(), failure.partition());
      return List.of();
    }
  }

  /** Moves an assigned partition to an offset, and drops what was fetched for it. */
  public synchronized void seek(String topic, int partition, long offset) {
    requireOpen();
    if (offset < 0) {
      throw new IllegalArgumentException("an offset cannot be negative");
    }
    assignment.seek(new TopicPartition(topic, partition), offset);
  }

  /** Moves an assigned partition to its first record that is still stored. */
  public void seekToStart(String topic, int partition) throws Exception {
    seekToTime(new TopicPartition(topic, partition), Control.TIME_EARLIEST);
  }

  /** Moves an assigned partition past its last record. */
  public void seekToEnd(String topic, int partition) throws Exception {
    seekToTime(new TopicPartition(topic, partition), Control.TIME_LATEST);
  }

  private synchronized void seekToTime(TopicPartition place, long timeMs) throws Exception {
    requireOpen();
    assignment.seek(place, control.offsetsAt(List.of(place), timeMs)[0]);
  }

  /** {@return the next offset that a poll will return from an assigned partition} */
  public synchronized long position(String topic, int partition) {
    return assignment.position(new TopicPartition(topic, partition));
  }

  /** {@return the partitions that the consumer reads, as of its last poll} */
  public synchronized Set<TopicPartition> assignment() {
    return assignment.partitions();
  }

  /**
   * Durably commits all that {@code poll} has returned from the present partitions. One that a seek
   * has moved since is left out.
   */
  public synchronized void commitSync() throws Exception {
    requireGroup();
    control.awaitCommits();
    control.checkCommits();
    control.commit(session(), assignment.committable());
  }

  /**
   * Like {@link #commitSync}, but returns at once. If the commit fails, the next {@code poll},
   * {@code commitSync} or {@code close} throws the failure.
   */
  public synchronized void commitAsync() {
    requireGroup();
    control.commitInBackground(session(), assignment.committable());
  }

  /** Waits for commits under way, leaves the group and disconnects. It starts no commit. */
  @Override
  public void close() throws Exception {
    isClosing = true;
    synchronized (this) {
      if (isClosed) {
        return;
      }
      isClosed = true;
      // A failed commit matters more than a failed leave, so it is thrown first.
      try (control;
          fetcher;
          AutoCloseable leaving = this::leave) {
        control.awaitCommits();
        control.checkCommits();
      }
    }
  }

  private void leave() throws Exception {
    if (membership != null) {
      membership.session.stop();
      membership.leave();
    }
  }

  private Session session() {
    return membership == null ? null : membership.session;
  }

  private void requireGroup() {
    requireOpen();
    require(group != null, "the consumer has no group");
  }

  private void requireOpen() {
    require(!isClosed, "the consumer is closed");
    require(isConnected, "call connect() first");
  }

  private static void require(boolean condition, String otherwise) {
    if (!condition) {
      throw new IllegalStateException(otherwise);
    }
  }
}
