package com.streamflow.ingest;

import java.util.concurrent.CompletableFuture;

/**
 * What {@link Producer} and {@link ExactlyOnceProducer} share.
 *
 * <p>One thread at a time may call a producer: a call that overlaps another throws {@link
 * java.util.ConcurrentModificationException} and has no effect. Only {@link #close} is exempt. Any
 * thread may wait for a future, and a future's callback may call the producer. Cancelling a future
 * does not withdraw its record.
 *
 * <p>A producer holds each record until it is acknowledged, and sends it again after a lost
 * connection. When it gives up, its futures fail with an {@link IngestException}.
 */
public interface ProducerBase extends AutoCloseable {
  /** {@return an empty invocation, which any producer can send} */
  default Invocation newInvocation() {
    return Invocation.create();
  }

  /** {@return the offset of the last record that this producer took, or -1 before the first} */
  long lastSentOffset();

  /**
   * {@return a future that completes when there is room for a record} The {@code trySend} that
   * follows finds that room, even if the connection is lost in between.
   */
  CompletableFuture<Void> waitReady();

  /** {@return {@link #waitAcknowledged(long)} of the {@link #lastSentOffset}} */
  default CompletableFuture<Long> waitAcknowledged() {
    return waitAcknowledged(lastSentOffset());
  }

  /**
   * {@return a future that completes when the broker's acknowledgements reach {@code offset}} Its
   * value is how far they have come, or -1: all of this producer's records up to there are on disk.
   */
  CompletableFuture<Long> waitAcknowledged(long offset);

  /**
   * Refuses further records, waits up to the close timeout for acknowledgements, and disconnects.
   *
   * @throws IngestException from the first call, if any record given to this producer is left
   *     without an acknowledgement
   */
  @Override
  void close();
}
