package com.streamflow.client.consumer;

import com.streamflow.client.internal.Time;
import java.time.Duration;

/**
 * A consumer's settings. Start from {@link #DEFAULT}.
 *
 * @param fetchBytesMax the size of a fetch; the broker sends at most 8 MiB, or one batch
 * @param retryTimeout how long an unreachable broker is tried before a call fails
 * @param sessionTimeout how long a group waits for a silent member: 500 ms to 30 minutes
 * @param restartOutOfRange whether an offset that is out of range moves to the partition's start,
 *     rather than failing the poll
 */
public record ConsumerConfig(
    int fetchBytesMax, Duration retryTimeout, Duration sessionTimeout, boolean restartOutOfRange) {
  /** Fetches of 2 MiB, retries for 30 s, sessions of 10 s, and an error when out of range. */
  public static final ConsumerConfig DEFAULT =
      new ConsumerConfig(2 << 20, Duration.ofSeconds(30), Duration.ofSeconds(10), false);

  /** Refuses settings that cannot work. */
  public ConsumerConfig {
    if (fetchBytesMax < 1) {
      throw new IllegalArgumentException("fetchBytesMax must be positive");
    }
    Time.checkNotNegative("retryTimeout", retryTimeout);
    if (sessionTimeout.compareTo(Duration.ofMillis(500)) < 0
        || sessionTimeout.compareTo(Duration.ofMinutes(30)) > 0) {
      throw new IllegalArgumentException("sessionTimeout must be from 500 ms to 30 minutes");
    }
  }

  /** {@return these settings with another fetch size} */
  public ConsumerConfig withFetchBytesMax(int bytes) {
    return new ConsumerConfig(bytes, retryTimeout, sessionTimeout, restartOutOfRange);
  }

  /** {@return these settings with another limit on retries} */
  public ConsumerConfig withRetryTimeout(Duration timeout) {
    return new ConsumerConfig(fetchBytesMax, timeout, sessionTimeout, restartOutOfRange);
  }

  /** {@return these settings with another session timeout} */
  public ConsumerConfig withSessionTimeout(Duration timeout) {
    return new ConsumerConfig(fetchBytesMax, retryTimeout, timeout, restartOutOfRange);
  }

  /** {@return these settings with another answer to an offset that is out of range} */
  public ConsumerConfig withRestartOutOfRange(boolean restart) {
    return new ConsumerConfig(fetchBytesMax, retryTimeout, sessionTimeout, restart);
  }
}
