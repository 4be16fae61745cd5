package com.streamflow.ingest;

import com.streamflow.client.internal.Time;
import com.streamflow.ingest.Encoder.Encoded;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.PriorityQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;

/**
 * A producer's unacknowledged records, window and futures, shared by its caller and its {@link
 * IngestStream}. It does no I/O and runs no callback.
 */
final class Outbox {
  /** What every stream may send before the broker has granted anything. */
  private static final int CREDIT_BYTES_INITIAL = 32 << 10;

  /** Roughly the memory of a record, beyond its bytes. */
  private static final int RECORD_OVERHEAD_BYTES = 64;

  /**
   * A callback on a complete future runs inside its caller, so a chain of sends would overflow the
   * stack. One future in this many is therefore left to the callback thread, which unwinds it.
   */
  private static final int UNWIND_INTERVAL = 16;

  /** {@code onWrite} settles {@code future}. Both are null if no caller waits for the write. */
  private record Waiting(Encoded record, Outcome<?> future, Runnable onWrite) {}

  private record AckWaiter(long offset, Outcome<Long> future) {}

  private final long bufferBytesMax;

  /** On the current stream, and not acknowledged. */
  private final ArrayDeque<Encoded> written = new ArrayDeque<>();

  /** The tail of {@link #written} that the I/O thread has yet to collect. */
  private List<Encoded> outgoing = new ArrayList<>();

  /** Behind {@link #written}, for want of window or of a stream. */
  private final ArrayDeque<Waiting> waiting = new ArrayDeque<>();

  private final List<Outcome<Void>> readyWaiters = new ArrayList<>();
  private final PriorityQueue<AckWaiter> ackWaiters =
      new PriorityQueue<>(Comparator.comparingLong(AckWaiter::offset));
  private List<Outcome<?>> settled = new ArrayList<>();

  private long bufferBytes;
  private long writtenBytes;
  private long creditBytes = CREDIT_BYTES_INITIAL;
  private long acknowledgedOffset = -1;
  private int immediateCount;
  private boolean isWritable;

  /** A caller has found no room, and there has been none since. */
  private boolean isRoomWanted;

  /** {@link #waitReady} has reported room, which the next record gets whatever happens. */
  private boolean isRoomPromised;

  private boolean isClosing;
  private IngestException failure;

  /** The records that were held at the failure, or offered after it. */
  private long abandonedCount;

  Outbox(long bufferBytesMax) {
    this.bufferBytesMax = bufferBytesMax;
  }

  /** Null if the producer has failed, in which case the record is not taken. */
  synchronized <T> CompletableFuture<T> send(Encoded record, T result) {
    checkOpen();
    if (failure != null) {
      abandonedCount++;
      return null;
    }
    if (isReady()) {
      take(record, null, null);
      return immediate(result);
    }
    // Callers that wait for each future have at most one record beyond the limit.
    boolean isPaced = waiting.isEmpty() || waiting.peekLast().future == null;
    if (bufferBytes >= bufferBytesMax && !isPaced) {
      throw new ProducerNotReadyException("the buffer is full: wait for each send's future");
    }
    Outcome<T> future = new Outcome<>();
    take(record, future, () -> future.succeed(result));
    return future;
  }

  /** Encodes the record only if there is room. */
  synchronized void trySend(Supplier<Encoded> record) {
    checkOpen();
    if (failure != null) {
      throw failure.prefixed("");
    }
    if (!isReady() && !isRoomPromised) {
      isRoomWanted = true;
      throw new ProducerNotReadyException("the producer has no room: see waitReady()");
    }
    take(record.get(), null, null);
  }

  synchronized CompletableFuture<Void> waitReady() {
    checkOpen();
    if (failure != null) {
      return CompletableFuture.failedFuture(failure);
    }
    if (isReady()) {
      isRoomPromised = true;
      return immediate(null);
    }
    isRoomWanted = true;
    Outcome<Void> future = new Outcome<>();
    readyWaiters.add(future);
    return future;
  }

  synchronized CompletableFuture<Long> waitAcknowledged(long offset) {
    if (offset <= acknowledgedOffset) {
      return CompletableFuture.completedFuture(acknowledgedOffset);
    }
    if (failure != null) {
      return CompletableFuture.failedFuture(failure);
    }
    Outcome<Long> future = new Outcome<>();
    ackWaiters.add(new AckWaiter(offset, future));
    return future;
  }

  private void checkOpen() {
    if (isClosing) {
      throw new IllegalStateException("the producer is closed");
    }
  }

  private boolean canWrite() {
    return isWritable && creditBytes > 0;
  }

  private boolean isReady() {
    return canWrite() && waiting.isEmpty() && bufferBytes < bufferBytesMax;
  }

  private void take(Encoded record, Outcome<?> future, Runnable onWrite) {
    if (isReady()) {
      write(record);
    } else {
      waiting.add(new Waiting(record, future, onWrite));
    }
    bufferBytes += memoryBytes(record);
    isRoomPromised = false;
  }

  private static int memoryBytes(Encoded record) {
    return record.request().length + RECORD_OVERHEAD_BYTES;
  }

  private void write(Encoded record) {
    creditBytes -= record.windowBytes();
    writtenBytes += memoryBytes(record);
    written.add(record);
    outgoing.add(record);
  }

  private <T> CompletableFuture<T> immediate(T result) {
    if (++immediateCount % UNWIND_INTERVAL != 0) {
      return CompletableFuture.completedFuture(result);
    }
    Outcome<T> future = new Outcome<T>().succeed(result);
    settled.add(future);
    return future;
  }

  /** The records that the stream must now carry, in order. */
  synchronized List<Encoded> pollOutgoing(boolean isWritable) {
    this.isWritable = isWritable;
    while (canWrite() && writtenBytes < bufferBytesMax && !waiting.isEmpty()) {
      Waiting next = waiting.remove();
      write(next.record);
      if (next.future != null) {
        next.onWrite.run();
        settled.add(next.future);
      }
    }
    if (isRoomWanted && isReady()) {
      isRoomWanted = false;
      isRoomPromised = !readyWaiters.isEmpty();
      readyWaiters.forEach(future -> settled.add(future.succeed(null)));
      readyWaiters.clear();
    }
    List<Encoded> records = outgoing;
    outgoing = new ArrayList<>();
    return records;
  }

  /** The futures that are to be announced. */
  synchronized List<Outcome<?>> pollSettled() {
    List<Outcome<?>> futures = settled;
    settled = new ArrayList<>();
    return futures;
  }

  synchronized void handleCredit(long bytes) {
    creditBytes += bytes;
  }

  /** Returns whether that was news. */
  synchronized boolean handleAcknowledged(long offset) {
    long before = acknowledgedOffset;
    while (written.size() > outgoing.size() && written.peek().offset() <= offset) {
      Encoded record = written.remove();
      bufferBytes -= memoryBytes(record);
      writtenBytes -= memoryBytes(record);
      acknowledgedOffset = record.offset();
    }
    while (!ackWaiters.isEmpty() && ackWaiters.peek().offset <= acknowledgedOffset) {
      settled.add(ackWaiters.remove().future.succeed(acknowledgedOffset));
    }
    notifyAll();
    return acknowledgedOffset > before;
  }

  /** Lines up everything unacknowledged for the next stream. */
  synchronized void handleDisconnect() {
    while (!written.isEmpty()) {
      waiting.addFirst(new Waiting(written.removeLast(), null, null));
    }
    outgoing.clear();
    writtenBytes = 0;
    creditBytes = CREDIT_BYTES_INITIAL;
    isWritable = false;
  }

  synchronized void handleFailure(IngestException failure) {
    this.failure = failure;
    handleDisconnect();
    abandonedCount = waiting.size();
    for (Waiting record : waiting) {
      if (record.future != null) {
        settled.add(record.future.fail(failure));
      }
    }
    waiting.clear();
    readyWaiters.forEach(future -> settled.add(future.fail(failure)));
    readyWaiters.clear();
    while (!ackWaiters.isEmpty()) {
      settled.add(ackWaiters.remove().future.fail(failure));
    }
    notifyAll();
  }

  /** Whether nothing is expected of the broker. */
  synchronized boolean isIdle() {
    return written.isEmpty() && waiting.isEmpty() && !isRoomWanted;
  }

  synchronized IngestException failure() {
    return failure;
  }

  /** Refuses further records, and waits for the others' acknowledgements until the deadline. */
  synchronized void drain(long deadlineNanos) throws InterruptedException {
    isClosing = true;
    isRoomWanted = false;
    while (!(written.isEmpty() && waiting.isEmpty()) && Time.nowNanos() < deadlineNanos) {
      TimeUnit.NANOSECONDS.timedWait(this, deadlineNanos - Time.nowNanos());
    }
  }

  /** For after the failure that ends every producer. */
  synchronized void checkNothingAbandoned() {
    if (abandonedCount > 0) {
      String after = acknowledgedOffset < 0 ? "" : " after offset " + acknowledgedOffset;
      throw failure.prefixed(abandonedCount + " record(s)" + after + " went unacknowledged: ");
    }
  }
}
