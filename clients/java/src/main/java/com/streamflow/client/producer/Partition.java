package com.streamflow.client.producer;

import com.streamflow.client.ErrorCode;
import com.streamflow.client.StreamFlowException;
import com.streamflow.client.StreamFlowException.Kind;
import com.streamflow.client.internal.Reply.Outcome;
import com.streamflow.client.producer.Batch.Stage;
import com.streamflow.common.model.TopicPartition;
import java.util.ArrayDeque;
import java.util.function.Consumer;
import java.util.stream.Stream;

/**
 * One partition's batches, from their first record to their outcome.
 *
 * <p>A batch is stamped when it is first sent, and is sent again unchanged until the broker has
 * answered for it, so the broker can drop duplicates. Any answer but success pauses the partition
 * until nothing is in flight. Then, if a batch has an unknown outcome, it and those after it are
 * sent again. If all are out of sequence, none is stored, and they are stamped anew under a higher
 * epoch.
 */
final class Partition {
  /** How many of a producer's batches the broker remembers for each partition. */
  private static final int WINDOW_BATCHES_MAX = 5;

  final TopicPartition place;
  private final Consumer<Batch> onSettled;

  /** Not yet stamped. Only the last takes more records. */
  private final ArrayDeque<Batch> gathering = new ArrayDeque<>();

  /**
   * In sequence order. A settled batch keeps its place until it is the first, or else the broker
   * could forget an earlier one that is still to be sent again.
   */
  private final ArrayDeque<Batch> window = new ArrayDeque<>();

  private long producerId;
  private short epoch;
  private int sequence;
  private boolean paused;

  /** The failure of the batch before the window, if that may yet be stored. */
  private StreamFlowException abandoned;

  /** The last retriable failure since the last success, to explain a timeout. */
  private StreamFlowException setback;

  Partition(TopicPartition place, long producerId, Consumer<Batch> onSettled) {
    this.place = place;
    this.producerId = producerId;
    this.onSettled = onSettled;
  }

  /** The open batch, if it stays within {@code batchBytesMax} with {@code recordBytes} more. */
  Batch batchWithRoom(int recordBytes, int batchBytesMax) {
    Batch open = gathering.peekLast();
    return open != null && open.records.sizeBytes() + recordBytes <= batchBytesMax ? open : null;
  }

  /** Starts a batch, which must be given a record at once. */
  Batch open(int recordBytes, long deadlineNanos) {
    // After a full batch, expect another.
    int previousBytes = gathering.isEmpty() ? 0 : gathering.getLast().records.sizeBytes();
    gathering.add(new Batch(place, recordBytes + previousBytes, deadlineNanos));
    return gathering.getLast();
  }

  private Batch first(Stage stage) {
    for (Batch batch : window) {
      if (batch.stage == stage) {
        return batch;
      }
    }
    return null;
  }

  /** What {@link #poll} would return, or null if nothing can be sent now. */
  Batch peek() {
    if (paused) {
      return null;
    }
    Batch due = first(Stage.DUE);
    return due != null || window.size() == WINDOW_BATCHES_MAX ? due : gathering.peek();
  }

  /** The next batch to send. Each needs an answer, or the news that it is lost, in order. */
  Batch poll() {
    Batch batch = peek();
    if (batch == gathering.peek()) {
      window.add(gathering.remove());
      stamp(batch);
    }
    batch.stage = Stage.IN_FLIGHT;
    return batch;
  }

  private void stamp(Batch batch) {
    batch.records.seal(producerId, epoch, sequence);
    sequence = (sequence + batch.records.recordCount()) & Integer.MAX_VALUE;
  }

  /** Takes the broker's answer for the oldest batch in flight. */
  void handleAnswer(Outcome answer) {
    Batch batch = first(Stage.IN_FLIGHT);
    StreamFlowException failure = answer.failure();
    paused |= failure != null;
    if (failure == null) {
      batch.offset = answer.offset();
      batch.stage = Stage.STORED;
      onSettled.accept(batch);
      setback = null;
      // An earlier batch was out of sequence, but a copy of it must have arrived since.
      for (Batch earlier; (earlier = first(Stage.OUT_OF_SEQUENCE)) != null; paused = true) {
        earlier.stage = Stage.DUE;
      }
    } else if (failure.code() == ErrorCode.OUT_OF_SEQUENCE) {
      batch.stage = Stage.OUT_OF_SEQUENCE;
      setback = setback == null ? failure : setback;
    } else if (failure.isRetriable()) {
      handleLostAnswer(failure);
    } else {
      // A broker that fails in the middle of a write cannot tell what it left.
      batch.inDoubt |= failure.code() == ErrorCode.UNKNOWN;
      fail(batch, failure);
    }
    slideWindow();
  }

  /** Takes the news that the oldest batch in flight will get no answer. */
  void handleLostAnswer(StreamFlowException cause) {
    Batch batch = first(Stage.IN_FLIGHT);
    batch.stage = Stage.DUE;
    batch.inDoubt = true;
    paused = true;
    setback = cause;
  }

  private void fail(Batch batch, StreamFlowException cause) {
    boolean needsWarning = batch.inDoubt && cause.kind() != Kind.UNCONFIRMED;
    batch.failure =
        needsWarning
            ? new StreamFlowException(
                Kind.UNCONFIRMED, "the record may or may not be stored", cause)
            : cause;
    batch.stage = Stage.FAILED;
    onSettled.accept(batch);
  }

  private void slideWindow() {
    while (!window.isEmpty() && window.peek().isSettled()) {
      Batch settled = window.remove();
      if (settled.stage == Stage.STORED || settled.inDoubt) {
        abandoned = settled.failure;
      }
    }
  }

  /**
   * Fails what is overdue and not in flight, and ends a pause if it can.
   *
   * @param outage why there is no connection, or null
   */
  void handleTick(long nowNanos, StreamFlowException outage) {
    for (Batch batch : window) {
      if (batch.deadlineNanos <= nowNanos && !batch.isSettled() && batch.stage != Stage.IN_FLIGHT) {
        fail(batch, timedOut(outage));
      }
    }
    while (!gathering.isEmpty() && gathering.peek().deadlineNanos <= nowNanos) {
      fail(gathering.remove(), timedOut(outage));
    }
    slideWindow();
    if (paused && first(Stage.IN_FLIGHT) == null) {
      resume();
    }
  }

  private StreamFlowException timedOut(StreamFlowException outage) {
    return new StreamFlowException(
        Kind.TIMED_OUT, "the delivery timed out", outage == null ? setback : outage);
  }

  private void resume() {
    paused = false;
    boolean resend = first(Stage.DUE) == null;
    if (resend) {
      restamp();
    }
    // What is out of sequence before the first due batch would only be refused again.
    for (Batch batch : window) {
      resend |= batch.stage == Stage.DUE;
      if (resend && !batch.isSettled()) {
        batch.stage = Stage.DUE;
      }
    }
  }

  private void restamp() {
    if (epoch == Short.MAX_VALUE) {
      producerId = (producerId + 1) & Long.MAX_VALUE;
      epoch = 0;
    } else {
      epoch++;
    }
    sequence = 0;
    for (Batch batch : window) {
      // A lost connection can still deliver the abandoned batch and then this one's old copy,
      // which a new stamp would duplicate.
      if (abandoned != null && batch.inDoubt && !batch.isSettled()) {
        fail(batch, abandoned);
      }
    }
    abandoned = null;
    window.removeIf(Batch::isSettled);
    window.forEach(this::stamp);
  }

  Stream<Batch> unsettled() {
    return Stream.concat(window.stream(), gathering.stream()).filter(batch -> !batch.isSettled());
  }

  /** Fails every batch, for good. */
  void abort(StreamFlowException cause) {
    for (Batch batch : unsettled().toList()) {
      batch.inDoubt |= batch.stage == Stage.IN_FLIGHT;
      fail(batch, cause);
    }
    window.clear();
    gathering.clear();
  }
}
