package com.streamflow.client.internal;

import java.time.Duration;
import java.util.concurrent.ThreadLocalRandom;

/** Paces the attempts during a run of failures. The pause doubles from 10 ms. */
public final class Backoff {
  public static final Duration PAUSE_MAX = Duration.ofSeconds(1);
  private static final long PAUSE_NANOS_MIN = 10_000_000;

  private final long pauseNanosMax;

  /** 0 while nothing fails. */
  private long pauseNanos;

  private long failingSinceNanos;
  private long retryAtNanos;

  public Backoff(Duration pauseMax) {
    pauseNanosMax = pauseMax.toNanos();
  }

  /** Notes a failure. Returns for how long there have been only failures. */
  public long fail() {
    long now = Time.nowNanos();
    if (pauseNanos == 0) {
      failingSinceNanos = now;
    }
    pauseNanos = Math.min(Math.max(2 * pauseNanos, PAUSE_NANOS_MIN), pauseNanosMax);
    // Clients that lost the same broker should not all return together.
    retryAtNanos = now + ThreadLocalRandom.current().nextLong(pauseNanos / 2, pauseNanos);
    return now - failingSinceNanos;
  }

  public void reset() {
    pauseNanos = 0;
    retryAtNanos = 0;
  }

  public long remainingNanos() {
    return Math.max(0, retryAtNanos - Time.nowNanos());
  }
}
