package com.streamflow.ingest;

import java.util.concurrent.CompletableFuture;

/**
 * Stores each record at least once, and numbers them from 0. A record that is sent again after a
 * lost connection can be stored twice, unless it has an idempotency key.
 */
public interface Producer extends ProducerBase {
  /**
   * Takes a record. The future gives its offset once the broker's window has let it onto the
   * stream, which is before it is durable. Waiting for each future paces the caller.
   *
   * @throws ProducerNotReadyException if sends that nobody waited for have filled the buffer
   */
  CompletableFuture<Long> send(Invocation invocation);

  /**
   * Puts a record onto the stream if that needs no wait, and returns its offset.
   *
   * @throws ProducerNotReadyException otherwise; see {@link #waitReady}
   * @throws IngestException if the producer has stopped
   */
  long trySend(Invocation invocation) throws ProducerNotReadyException;
}
