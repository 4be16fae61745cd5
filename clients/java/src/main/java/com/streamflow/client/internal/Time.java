package com.streamflow.client.internal;

import java.time.Duration;

/** Monotonic time that is never negative, so that instants compare with {@code <}. */
public final class Time {
  private static final long ORIGIN_NANOS = System.nanoTime();
  private static final Duration LONGEST = Duration.ofDays(36_500);

  private Time() {}

  public static long nowNanos() {
    return System.nanoTime() - ORIGIN_NANOS;
  }

  /** Cuts a duration that means "for ever" to one that can be added to an instant. */
  public static long nanos(Duration duration) {
    return (duration.compareTo(LONGEST) > 0 ? LONGEST : duration).toNanos();
  }

  public static void checkNotNegative(String name, Duration duration) {
    if (duration.isNegative()) {
      throw new IllegalArgumentException(name + " cannot be negative");
    }
  }
}
