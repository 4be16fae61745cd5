package com.streamflow.client.producer;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.StreamFlowException.Kind;
import com.streamflow.client.internal.Announcer;
import com.streamflow.client.internal.BatchBuilder;
import com.streamflow.client.internal.Reply;
import com.streamflow.client.internal.Request;
import com.streamflow.client.internal.Time;
import com.streamflow.client.producer.Batch.Delivery;
import com.streamflow.client.producer.Pipeline.Lookup;
import java.security.SecureRandom;
import java.util.List;
import java.util.concurrent.TimeUnit;

/** Where the callers' threads and the I/O thread meet: the pipeline, under this object's lock. */
final class Outbox {
  private final ProducerConfig config;
  private final Runnable wakeSender;
  private final Pipeline pipeline;
  private final Announcer announcer = new Announcer(this::signal);

  /** For records sent by callbacks, which may wait for them and so hold up the other announcer. */
  private final Announcer nestedAnnouncer = new Announcer(this::signal);

  /** The sender has been woken, and has not yet run out of requests. */
  private boolean isSenderAwake;

  /** The first failure of a future since the last flush. */
  private StreamFlowException unreported;

  /** Why no more records are taken. */
  private StreamFlowException stopped;

  Outbox(ProducerConfig config, Runnable wakeSender) {
    this.config = config;
    this.wakeSender = wakeSender;
    long producerId = new SecureRandom().nextLong() & Long.MAX_VALUE;
    pipeline = new Pipeline(config, producerId, Time::nowNanos, this::settle);
  }

  /** Buffers a record. Only an announced delivery is ever completed. */
  Delivery add(ProducerRecord record, boolean isAnnounced)
      throws StreamFlowException, InterruptedException {
    long recordBytes =
        BatchBuilder.FRAMING_BYTES_MAX
            + BatchBuilder.contentBytes(record.key(), record.value(), record.headers());
    long timestampMs =
        record.timestampMs() == null ? System.currentTimeMillis() : record.timestampMs();
    boolean isNested = Announcer.isInCallback();
    synchronized (this) {
      Topic topic = pipeline.topic(record.topic());
      if (stopped != null
          || topic == null
          || topic.misfit(record, recordBytes) != null
          || !hasRoom(recordBytes, isNested)) {
        topic = awaitAdmission(record, recordBytes, isNested);
      }
      if (!pipeline.isBusy()) {
        // Its ticks have stopped, and only a tick can end a partition's pause.
        isSenderAwake = true;
        wakeSender.run();
      }
      Delivery delivery = pipeline.add(topic, record, (int) recordBytes, timestampMs);
      if (isAnnounced) {
        (isNested ? delivery.batch.nestedDeliveries : delivery.batch.deliveries).add(delivery);
      }
      alertSender();
      return delivery;
    }
  }

  private boolean hasRoom(long recordBytes, boolean isNested) {
    // Slow callbacks hold back new records, but a callback must not wait for itself.
    long backlogBytes = isNested ? 0 : announcer.backlogBytes() + nestedAnnouncer.backlogBytes();
    long usedBytes = pipeline.bufferedBytes() + backlogBytes;
    return usedBytes == 0 || usedBytes + recordBytes <= config.bufferBytesMax();
  }

  private Topic awaitAdmission(ProducerRecord record, long recordBytes, boolean isNested)
      throws StreamFlowException, InterruptedException {
    long deadlineNanos = Time.nowNanos() + Time.nanos(config.blockTimeout());
    boolean isFresh = false;
    while (stopped == null) {
      Topic topic = pipeline.topic(record.topic());
      StreamFlowException misfit = topic == null ? null : topic.misfit(record, recordBytes);
      if (misfit != null && isFresh) {
        throw misfit;
      } else if (topic == null || misfit != null) {
        // The topic may have gained partitions, or a higher limit.
        awaitLookup(record.topic(), deadlineNanos);
        isFresh = true;
      } else if (hasRoom(recordBytes, isNested)) {
        return topic;
      } else {
        await(deadlineNanos, "room in the producer's buffer");
      }
    }
    throw stopped;
  }

  private void awaitLookup(String topic, long deadlineNanos)
      throws StreamFlowException, InterruptedException {
    Lookup lookup = pipeline.lookUp(topic);
    alertSender();
    while (!lookup.isDone && stopped == null) {
      await(deadlineNanos, "the description of " + topic);
    }
    // A lookup that an earlier caller began can run out before this caller's time does.
    if (lookup.failure != null && lookup.failure.kind() != Kind.TIMED_OUT) {
      throw lookup.failure;
    }
  }

  private void await(long deadlineNanos, String what)
      throws StreamFlowException, InterruptedException {
    long remainingNanos = deadlineNanos - Time.nowNanos();
    if (remainingNanos <= 0) {
      throw new StreamFlowException(
          Kind.TIMED_OUT, "timed out waiting for " + what, pipeline.outage());
    }
    TimeUnit.NANOSECONDS.timedWait(this, remainingNanos);
  }

  private void alertSender() {
    if (!isSenderAwake && pipeline.maySend()) {
      isSenderAwake = true;
      wakeSender.run();
    }
  }

  private synchronized void signal() {
    notifyAll();
  }

  private void settle(Batch batch) {
    if (batch.failure != null
        && !(batch.deliveries.isEmpty() && batch.nestedDeliveries.isEmpty())) {
      report(batch.failure);
    }
    announcer.add(batch.deliveries, Batch.DELIVERY_BYTES);
    nestedAnnouncer.add(batch.nestedDeliveries, Batch.DELIVERY_BYTES);
    batch.records = null;
    batch.deliveries = null;
    batch.nestedDeliveries = null;
    batch.settled.countDown();
  }

  /** Keeps a future's failure for the next flush, in case nobody looks at the future. */
  synchronized void report(StreamFlowException failure) {
    unreported = unreported == null ? failure : unreported;
  }

  void flush() throws StreamFlowException, InterruptedException {
    List<Batch> batches;
    synchronized (this) {
      batches = pipeline.unsettled();
    }
    for (Batch batch : batches) {
      batch.settled.await();
    }
    if (!Announcer.isInCallback()) {
      long deadlineNanos = Time.nowNanos() + Time.nanos(config.deliveryTimeout());
      announcer.awaitCallbacks(deadlineNanos);
      nestedAnnouncer.awaitCallbacks(deadlineNanos);
    }
    synchronized (this) {
      StreamFlowException failure = unreported;
      unreported = null;
      if (failure != null) {
        // A new exception, since try-with-resources cannot take the same one twice.
        throw new StreamFlowException(failure.kind(), "a send failed", failure);
      }
    }
  }

  /** Refuses further records. The sender ends when it has settled those that are there. */
  synchronized void close() {
    if (stopped == null) {
      stopped = new StreamFlowException(Kind.STOPPED, "the producer is closed", null);
    }
    notifyAll();
    wakeSender.run();
  }

  synchronized Request pollRequest() {
    Request request = pipeline.pollRequest();
    isSenderAwake = request != null;
    return request;
  }

  synchronized void handleReply(Reply reply) throws StreamFlowException {
    pipeline.handleReply(reply);
    notifyAll();
  }

  synchronized void handleDisconnect(StreamFlowException cause) {
    pipeline.handleDisconnect(cause);
  }

  /** Throws if the connection must be given up. */
  synchronized void handleTick() throws StreamFlowException {
    announcer.handleTick();
    nestedAnnouncer.handleTick();
    pipeline.handleTick();
    notifyAll();
    if (pipeline.isStalled()) {
      throw new StreamFlowException(Kind.CONNECTION, "the broker did not answer in time", null);
    }
  }

  /** Whether a connection is needed. If not, the next record wakes the sender. */
  synchronized boolean isBusy() {
    isSenderAwake &= pipeline.isBusy();
    return pipeline.isBusy();
  }

  synchronized boolean needsTicks() {
    return isBusy() || announcer.needsTicks() || nestedAnnouncer.needsTicks();
  }

  synchronized boolean isFinished() {
    return stopped != null
        && pipeline.bufferedBytes() == 0
        && !announcer.needsTicks()
        && !nestedAnnouncer.needsTicks();
  }

  /** Takes the news that the sender has ended, so that nobody waits for it. */
  synchronized void handleExit(Throwable crash) {
    if (crash != null) {
      stopped = new StreamFlowException(Kind.STOPPED, "the producer's thread failed", crash);
    }
    pipeline.abort(stopped);
    announcer.stop();
    nestedAnnouncer.stop();
    notifyAll();
  }
}
