package com.streamflow.client.producer;

import java.time.Duration;

/**
 * A producer's settings. Start from {@link #DEFAULT}.
 *
 * @param bufferBytesMax the unacknowledged bytes at which a send waits
 * @param batchBytesMax the size of a full batch; a larger record gets a batch of its own
 * @param blockTimeout how long a send waits for room in the buffer or for a topic's description
 * @param deliveryTimeout how long a batch is tried, from its first record
 */
public record ProducerConfig(
    long bufferBytesMax, int batchBytesMax, Duration blockTimeout, Duration deliveryTimeout) {
  /** A buffer of 32 MiB, batches of 256 KiB, 1 minute to block and 2 minutes to deliver. */
  public static final ProducerConfig DEFAULT =
      new ProducerConfig(32 << 20, 256 << 10, Duration.ofMinutes(1), Duration.ofMinutes(2));

  /** Refuses settings that cannot work. */
  public ProducerConfig {
    if (bufferBytesMax < 1 || batchBytesMax < 1) {
      throw new IllegalArgumentException("bufferBytesMax and batchBytesMax must be positive");
    }
    if (blockTimeout.compareTo(Duration.ZERO) <= 0
        || deliveryTimeout.compareTo(Duration.ZERO) <= 0) {
      throw new IllegalArgumentException("blockTimeout and deliveryTimeout must be positive");
    }
  }

  /** {@return these settings with another buffer size} */
  public ProducerConfig withBufferBytesMax(long bytes) {
    return new ProducerConfig(bytes, batchBytesMax, blockTimeout, deliveryTimeout);
  }

  /** {@return these settings with another batch size} */
  public ProducerConfig withBatchBytesMax(int bytes) {
    return new ProducerConfig(bufferBytesMax, bytes, blockTimeout, deliveryTimeout);
  }

  /** {@return these settings with another limit on a send's wait} */
  public ProducerConfig withBlockTimeout(Duration timeout) {
    return new ProducerConfig(bufferBytesMax, batchBytesMax, timeout, deliveryTimeout);
  }

  /** {@return these settings with another limit on retries} */
  public ProducerConfig withDeliveryTimeout(Duration timeout) {
    return new ProducerConfig(bufferBytesMax, batchBytesMax, blockTimeout, timeout);
  }
}
