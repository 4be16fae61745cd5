package com.streamflow.client.consumer;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.StreamFlowException.Kind;
import com.streamflow.client.internal.Address;
import com.streamflow.client.internal.Backoff;
import com.streamflow.client.internal.Connection;
import com.streamflow.client.internal.Reply;
import com.streamflow.client.internal.Time;
import java.util.concurrent.TimeUnit;

/** Keeps one fetch in flight on a connection of its own. It runs on the polling thread. */
final class Fetcher implements AutoCloseable {
  private final Address address;
  private final ConsumerConfig config;
  private final Assignment assignment;
  private final Backoff backoff = new Backoff(Backoff.PAUSE_MAX);
  private Connection connection;

  Fetcher(Address address, ConsumerConfig config, Assignment assignment) {
    this.address = address;
    this.config = config;
    this.assignment = assignment;
  }

  /** Waits up to {@code waitNanos} for a reply, and hands it to the assignment. */
  void fetch(long waitNanos) throws StreamFlowException, InterruptedException {
    if (assignment.isEmpty() || backoff.remainingNanos() > 0) {
      TimeUnit.NANOSECONDS.sleep(
          assignment.isEmpty() ? waitNanos : Math.min(waitNanos, backoff.remainingNanos()));
      return;
    }
    try {
      exchange(waitNanos);
    } catch (StreamFlowException failure) {
      close();
      if (!failure.isRetriable()) {
        throw failure;
      }
      if (backoff.fail() >= Time.nanos(config.retryTimeout())) {
        backoff.reset();
        throw new StreamFlowException(Kind.TIMED_OUT, "timed out", failure);
      }
    }
  }

  private void exchange(long waitNanos) throws StreamFlowException, InterruptedException {
    // A waiting fetch can be ended only with its connection.
    if (assignment.isFetchOutdated()) {
      close();
    }
    if (connection == null) {
      connection = Connection.open(address, Connection.SILENCE_MAX);
    }
    if (!assignment.isFetching()) {
      connection.send(assignment.startFetch(config.fetchBytesMax()));
    }
    Reply reply = connection.receive(waitNanos);
    if (reply != null) {
      assignment.handleReply(reply);
      backoff.reset();
      // The broker works on the next while the caller works on this.
      connection.send(assignment.startFetch(config.fetchBytesMax()));
    }
  }

  @Override
  public void close() {
    assignment.abandonFetch();
    if (connection != null) {
      connection.close();
      connection = null;
    }
  }
}
