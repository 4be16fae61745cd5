package com.streamflow.ingest;

import com.streamflow.client.internal.Time;
import java.time.Duration;
import java.util.ConcurrentModificationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Consumer;
import java.util.function.Supplier;

/** The caller's side of a producer. The two kinds differ only in who picks the offsets. */
abstract class StreamProducer implements ProducerBase {
  /** {@code onClosed} is told when the producer no longer needs the I/O thread. */
  record Parts(
      Encoder encoder,
      Outbox outbox,
      IngestStream stream,
      Duration closeTimeout,
      Consumer<StreamProducer> onClosed) {}

  static final class AtLeastOnce extends StreamProducer implements Producer {
    AtLeastOnce(Parts parts) {
      super(parts);
    }

    @Override
    public CompletableFuture<Long> send(Invocation invocation) {
      return alone(() -> sendAt(lastOffset + 1, invocation, lastOffset + 1));
    }

    @Override
    public long trySend(Invocation invocation) {
      return alone(() -> trySendAt(lastOffset + 1, invocation));
    }
  }

  static final class ExactlyOnce extends StreamProducer implements ExactlyOnceProducer {
    ExactlyOnce(Parts parts) {
      super(parts);
    }

    @Override
    public CompletableFuture<Void> send(long offset, Invocation invocation) {
      return alone(() -> sendAt(offset, invocation, null));
    }

    @Override
    public void trySend(long offset, Invocation invocation) {
      alone(() -> trySendAt(offset, invocation));
    }
  }

  private final Parts parts;
  private final AtomicBoolean isInUse = new AtomicBoolean();
  private final Object closeLock = new Object();
  private boolean isClosed;

  /** Like the encoder, only for use within {@link #alone}. */
  long lastOffset = -1;

  private StreamProducer(Parts parts) {
    this.parts = parts;
  }

  /** No callback runs within a call, so an overlap always means a second thread. */
  final <T> T alone(Supplier<T> call) {
    if (!isInUse.compareAndSet(false, true)) {
      throw new ConcurrentModificationException("another thread is using this producer");
    }
    try {
      return call.get();
    } finally {
      isInUse.setRelease(false);
    }
  }

  final <T> CompletableFuture<T> sendAt(long offset, Invocation invocation, T result) {
    checkRises(offset);
    CompletableFuture<T> future =
        parts.outbox.send(parts.encoder.encode(offset, invocation), result);
    if (future == null) {
      return CompletableFuture.failedFuture(parts.outbox.failure());
    }
    noteTaken(offset, invocation);
    parts.stream.wake();
    return future;
  }

  final long trySendAt(long offset, Invocation invocation) {
    checkRises(offset);
    try {
      parts.outbox.trySend(() -> parts.encoder.encode(offset, invocation));
    } finally {
      // A refusal too, which may be the reason to reconnect.
      parts.stream.wake();
    }
    noteTaken(offset, invocation);
    return offset;
  }

  private void checkRises(long offset) {
    if (offset <= lastOffset) {
      throw new IllegalArgumentException(
          "offsets must rise, and " + offset + " is not above " + lastOffset);
    }
  }

  private void noteTaken(long offset, Invocation invocation) {
    lastOffset = offset;
    parts.encoder.handleTaken(invocation);
  }

  @Override
  public final long lastSentOffset() {
    return alone(() -> lastOffset);
  }

  @Override
  public final CompletableFuture<Void> waitReady() {
    CompletableFuture<Void> future = alone(parts.outbox::waitReady);
    parts.stream.wake();
    return future;
  }

  @Override
  public final CompletableFuture<Long> waitAcknowledged(long offset) {
    return alone(() -> parts.outbox.waitAcknowledged(offset));
  }

  @Override
  public final void close() {
    close(Time.nowNanos() + Time.nanos(parts.closeTimeout));
  }

  final void close(long deadlineNanos) {
    synchronized (closeLock) {
      if (isClosed) {
        return;
      }
      isClosed = true;
      try {
        parts.outbox.drain(deadlineNanos);
      } catch (InterruptedException impatient) {
        Thread.currentThread().interrupt();
      }
      parts.stream.close();
      parts.onClosed.accept(this);
      parts.outbox.checkNothingAbandoned();
    }
  }
}
