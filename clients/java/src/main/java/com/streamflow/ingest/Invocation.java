package com.streamflow.ingest;

import com.streamflow.client.internal.Time;
import java.time.Duration;
import java.time.Instant;

/** One record. Sending copies it, so it and its body may be changed and sent again at once. */
public final class Invocation extends InvocationFields<Invocation> {
  private static final byte[] EMPTY = {};
  private static final Instant LATEST = Instant.ofEpochMilli(Long.MAX_VALUE);

  private byte[] body = EMPTY;
  private Duration delay;
  private Instant invokeTime;
  private String traceparent;
  private String tracestate;

  Invocation() {}

  /** {@return an invocation with an empty body and nothing else set} */
  public static Invocation create() {
    return new Invocation();
  }

  @Override
  Invocation self() {
    return this;
  }

  /** Sets the record's value. Null means an empty one. */
  public Invocation setBody(byte[] body) {
    this.body = body == null ? EMPTY : body;
    return this;
  }

  /**
   * Keeps the record out of its topic for this long, counted from the send by this machine's clock.
   * A delay replaces an invoke time.
   */
  public Invocation setDelay(Duration delay) {
    if (delay != null) {
      Time.checkNotNegative("a delay", delay);
      invokeTime = null;
    }
    this.delay = delay;
    return this;
  }

  /** Keeps the record out of its topic until this time. An invoke time replaces a delay. */
  public Invocation setInvokeTime(Instant invokeTime) {
    if (invokeTime != null) {
      if (invokeTime.isBefore(Instant.EPOCH) || invokeTime.isAfter(LATEST)) {
        throw new IllegalArgumentException("the invoke time " + invokeTime + " is out of range");
      }
      delay = null;
    }
    this.invokeTime = invokeTime;
    return this;
  }

  /** Sets the W3C {@code traceparent}, which is stored in a header. */
  public Invocation setTraceparent(String traceparent) {
    this.traceparent = traceparent;
    return this;
  }

  /** Sets the W3C {@code tracestate}, which is stored in a header. */
  public Invocation setTracestate(String tracestate) {
    this.tracestate = tracestate;
    return this;
  }

  /** {@return the array that was given to {@link #setBody}} */
  public byte[] getBody() {
    return body;
  }

  /** {@return the delay, or null} */
  public Duration getDelay() {
    return delay;
  }

  /** {@return the invoke time, or null} */
  public Instant getInvokeTime() {
    return invokeTime;
  }

  /** {@return the {@code traceparent}, or null} */
  public String getTraceparent() {
    return traceparent;
  }

  /** {@return the {@code tracestate}, or null} */
  public String getTracestate() {
    return tracestate;
  }
}
