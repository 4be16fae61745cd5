package com.streamflow.client.consumer;

import com.streamflow.client.ErrorCode;
import com.streamflow.client.StreamFlowException;
import com.streamflow.client.internal.Address;
import com.streamflow.client.internal.Link;
import com.streamflow.client.internal.Reply;
import com.streamflow.client.internal.Request;
import com.streamflow.client.internal.Time;
import java.time.Duration;
import java.util.UUID;
import java.util.concurrent.TimeUnit;

/** A member's standing in its group, kept up by heartbeats on their own thread and connection. */
final class Session {
  private static final long HEARTBEAT_NANOS_MAX = 1_000_000_000;

  enum Standing {
    /** It has not joined, or has been put out. */
    OUTSIDE,
    /** It still holds its partitions, but must join again. */
    REJOIN,
    /** No heartbeat has been answered for so long that others may have its partitions. */
    UNCERTAIN,
    MEMBER
  }

  final String group;
  final String member = "java-" + UUID.randomUUID();
  private final ConsumerConfig config;
  private final Duration interval;
  private final Link link;
  private final Thread thread = new Thread(this::beat, "streamflow-heartbeat");

  private Standing standing = Standing.OUTSIDE;
  private int generation;

  /** Tells news of an earlier membership from news of this one. */
  private long joinCount;

  private long certainUntilNanos;
  private StreamFlowException failure;

  private Session(Address address, String group, ConsumerConfig config) {
    this.group = group;
    this.config = config;
    interval =
        Duration.ofNanos(Math.min(config.sessionTimeout().toNanos() / 4, HEARTBEAT_NANOS_MAX));
    link = new Link(address, config.sessionTimeout().dividedBy(2), interval);
  }

  static Session start(Address address, String group, ConsumerConfig config) {
    Session session = new Session(address, group, config);
    session.thread.setDaemon(true);
    session.thread.start();
    return session;
  }

  /** Throws, once, what has kept the last heartbeat from being answered. */
  synchronized Standing standing() throws StreamFlowException {
    StreamFlowException unreported = failure;
    failure = null;
    if (unreported != null) {
      throw unreported;
    }
    boolean hasLapsed = standing == Standing.MEMBER && Time.nowNanos() >= certainUntilNanos;
    return hasLapsed ? Standing.UNCERTAIN : standing;
  }

  synchronized int generation() {
    return generation;
  }

  synchronized void handleJoined(int generation, long sentAtNanos) {
    this.generation = generation;
    joinCount++;
    standing = Standing.MEMBER;
    extend(sentAtNanos);
  }

  private void extend(long sentAtNanos) {
    // The margin covers the time from the check to the caller, and clocks that run apart.
    certainUntilNanos = sentAtNanos + config.sessionTimeout().toNanos() / 10 * 9;
    failure = null;
  }

  synchronized void requestRejoin() {
    standing = standing == Standing.MEMBER ? Standing.REJOIN : standing;
  }

  /** Takes the error code of a heartbeat or a commit. */
  synchronized void handleCode(int code) {
    if (code == ErrorCode.UNKNOWN_MEMBER) {
      standing = Standing.OUTSIDE;
    } else if (code == ErrorCode.REJOIN_GROUP) {
      requestRejoin();
    }
  }

  private void beat() {
    try (link) {
      while (true) {
        TimeUnit.NANOSECONDS.sleep(interval.toNanos());
        long join;
        synchronized (this) {
          if (standing == Standing.OUTSIDE) {
            continue;
          }
          join = joinCount;
        }
        try {
          link.call(request(Request.HEARTBEAT), config.retryTimeout(), Reply::check);
          handleHeartbeat(join, null);
        } catch (StreamFlowException refusal) {
          handleHeartbeat(join, refusal);
        }
      }
    } catch (InterruptedException stopped) {
      // That is how stop() ends the thread.
    }
  }

  private synchronized void handleHeartbeat(long join, StreamFlowException refusal) {
    int code = refusal == null ? ErrorCode.NONE : refusal.code();
    if (join != joinCount) {
      return;
    }
    if (refusal == null || code == ErrorCode.REJOIN_GROUP) {
      extend(link.sentAtNanos());
    } else {
      failure = code == ErrorCode.UNKNOWN_MEMBER ? null : refusal;
    }
    handleCode(code);
  }

  /** Starts a request that names the group and the member. */
  Request request(short key) {
    return new Request(key).string(group).string(member);
  }

  void stop() {
    thread.interrupt();
  }
}
