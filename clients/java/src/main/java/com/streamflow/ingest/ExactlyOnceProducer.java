package com.streamflow.ingest;

import java.util.concurrent.CompletableFuture;

/**
 * Stores each record once. The caller numbers the records, and the broker drops, yet acknowledges,
 * those that it has stored under the same producer id. So after a crash, use the same id, give each
 * record the offset that it had before, and start from any point that was acknowledged.
 *
 * <p>Each sequence of offsets needs an id of its own. A new producer stops an older one that is
 * connected with the same id.
 */
public interface ExactlyOnceProducer extends ProducerBase {
  /**
   * Takes a record. The future completes once the broker's window has let it onto the stream, which
   * is before it is durable. Waiting for each future paces the caller.
   *
   * @throws IllegalArgumentException unless {@code offset} is above {@link #lastSentOffset}
   * @throws ProducerNotReadyException if sends that nobody waited for have filled the buffer
   */
  CompletableFuture<Void> send(long offset, Invocation invocation);

  /**
   * Puts a record onto the stream if that needs no wait.
   *
   * @throws ProducerNotReadyException otherwise; see {@link #waitReady}
   * @throws IllegalArgumentException unless {@code offset} is above {@link #lastSentOffset}
   * @throws IngestException if the producer has stopped
   */
  void trySend(long offset, Invocation invocation) throws ProducerNotReadyException;
}
