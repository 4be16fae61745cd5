package com.streamflow.client.producer;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.internal.Announcer;
import com.streamflow.client.internal.BatchBuilder;
import com.streamflow.common.model.TopicPartition;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;

/** Records that are sent together and share one outcome. */
final class Batch {
  /** What a record's future takes, so that tiny records cannot outgrow the buffer's limit. */
  static final int DELIVERY_BYTES = 48;

  enum Stage {
    DUE,
    IN_FLIGHT,
    OUT_OF_SEQUENCE,
    STORED,
    FAILED
  }

  /** The future of one record. */
  static final class Delivery extends CompletableFuture<RecordMetadata>
      implements Announcer.Announcement {
    final Batch batch;
    private final int index;
    private final int sizeBytes;

    Delivery(Batch batch, int index, int sizeBytes) {
      this.batch = batch;
      this.index = index;
      this.sizeBytes = sizeBytes;
    }

    RecordMetadata metadata() {
      TopicPartition place = batch.place;
      return new RecordMetadata(place.topic(), place.partition(), batch.offset + index, sizeBytes);
    }

    /** Passes on the batch's outcome, which runs the caller's callbacks. */
    @Override
    public void announce() {
      if (batch.failure == null) {
        complete(metadata());
      } else {
        completeExceptionally(batch.failure);
      }
    }
  }

  final TopicPartition place;
  final long deadlineNanos;
  final CountDownLatch settled = new CountDownLatch(1);

  // The next three are dropped with the outcome, since a caller may keep a future for long.
  BatchBuilder records;
  List<Delivery> deliveries = new ArrayList<>();

  /** Those of records that were sent from inside a callback. */
  List<Delivery> nestedDeliveries = new ArrayList<>();

  Stage stage = Stage.DUE;

  /** Some copy of it was sent and got no clear answer, so it may be stored, now or later. */
  boolean inDoubt;

  /** Its share of the buffer. */
  long chargedBytes;

  long offset;
  StreamFlowException failure;

  Batch(TopicPartition place, int expectedBytes, long deadlineNanos) {
    this.place = place;
    this.deadlineNanos = deadlineNanos;
    records = new BatchBuilder(expectedBytes);
  }

  boolean isSettled() {
    return stage == Stage.STORED || stage == Stage.FAILED;
  }
}
