package com.streamflow.client.internal;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.StreamFlowException.Kind;
import java.time.Duration;
import java.util.concurrent.TimeUnit;

/** Makes calls that are safe to repeat, one at a time, and reconnects as needed. */
public final class Link implements AutoCloseable {
  /** Reads a reply. A retriable failure makes the link ask again. */
  public interface Parser<T> {
    T parse(Reply reply) throws StreamFlowException;
  }

  private final Address address;
  private final Duration silenceMax;
  private final Duration pauseMax;
  private Connection connection;
  private long sentAtNanos;

  public Link(Address address, Duration silenceMax, Duration pauseMax) {
    this.address = address;
    this.silenceMax = silenceMax;
    this.pauseMax = pauseMax;
  }

  /** Tries once, unless it is connected. */
  public synchronized void connect() throws StreamFlowException, InterruptedException {
    if (connection == null) {
      connection = Connection.open(address, silenceMax);
    }
  }

  public synchronized <T> T call(Request request, Duration retryTimeout, Parser<T> parser)
      throws StreamFlowException, InterruptedException {
    Backoff backoff = new Backoff(pauseMax);
    long deadlineNanos = Time.nowNanos() + Time.nanos(retryTimeout);
    while (true) {
      try {
        return parser.parse(attempt(request));
      } catch (StreamFlowException failure) {
        if (!failure.isRetriable()) {
          throw failure;
        }
        if (Time.nowNanos() >= deadlineNanos) {
          throw new StreamFlowException(Kind.TIMED_OUT, "timed out", failure);
        }
        backoff.fail();
        TimeUnit.NANOSECONDS.sleep(backoff.remainingNanos());
      }
    }
  }

  private Reply attempt(Request request) throws StreamFlowException, InterruptedException {
    connect();
    try {
      sentAtNanos = Time.nowNanos();
      return connection.call(request);
    } catch (StreamFlowException | InterruptedException failure) {
      close();
      throw failure;
    }
  }

  /** When the last attempt began. The broker cannot have seen it earlier. */
  public synchronized long sentAtNanos() {
    return sentAtNanos;
  }

  @Override
  public synchronized void close() {
    if (connection != null) {
      connection.close();
      connection = null;
    }
  }
}
