package com.streamflow.client.producer;

import com.streamflow.client.ErrorCode;
import com.streamflow.client.StreamFlowException;
import com.streamflow.client.StreamFlowException.Kind;
import com.streamflow.client.internal.BatchFormat;
import com.streamflow.client.internal.Reply;
import com.streamflow.client.internal.Reply.Outcome;
import com.streamflow.client.internal.Request;
import com.streamflow.client.internal.Time;
import com.streamflow.client.producer.Batch.Delivery;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.Consumer;
import java.util.function.LongSupplier;

/**
 * The producer's state machine: records go in, requests come out. It does no I/O. While it {@link
 * #isBusy}, call {@link #handleTick} regularly, which paces retries and enforces deadlines.
 */
final class Pipeline {
  private static final int REQUESTS_IN_FLIGHT_MAX = 5;

  /** Exceeded only by a request of one batch. */
  private static final int REQUEST_BYTES_MAX = 2 << 20;

  private static final int REQUEST_BATCHES_MAX = 4096;

  /** How soon added partitions are noticed. */
  private static final long DESCRIPTION_NANOS_MAX = 30_000_000_000L;

  /** A request for a topic's description. */
  static final class Lookup {
    private final String topic;
    private final long deadlineNanos;

    /** In flight, or waiting for a tick to be sent again. */
    private boolean isSent;

    boolean isDone;
    StreamFlowException failure;

    private Lookup(String topic, long deadlineNanos) {
      this.topic = topic;
      this.deadlineNanos = deadlineNanos;
    }
  }

  /** A request in flight: a lookup, or else one batch for each of the partitions. */
  private record Sent(Lookup lookup, List<Partition> partitions, long deadlineNanos) {}

  private final ProducerConfig config;
  private final long producerId;
  private final LongSupplier clockNanos;
  private final Consumer<Batch> onSettled;
  private final Map<String, Topic> topics = new HashMap<>();
  private final Map<String, Lookup> lookups = new LinkedHashMap<>();

  /** The partitions with something to send, longest waiting first. */
  private final Set<Partition> line = new LinkedHashSet<>();

  private final ArrayDeque<Sent> inFlight = new ArrayDeque<>();
  private long bufferedBytes;

  /** Why the last connection failed, until a reply comes over a new one. */
  private StreamFlowException outage;

  Pipeline(
      ProducerConfig config, long producerId, LongSupplier clockNanos, Consumer<Batch> onSettled) {
    this.config = config;
    this.producerId = producerId;
    this.clockNanos = clockNanos;
    this.onSettled = onSettled;
  }

  /** The topic, or null if it needs a {@link #lookUp}. */
  Topic topic(String name) {
    Topic topic = topics.get(name);
    return topic == null || topic.isOutdated ? null : topic;
  }

  Lookup lookUp(String topic) {
    return lookups.computeIfAbsent(
        topic,
        name -> new Lookup(name, clockNanos.getAsLong() + Time.nanos(config.blockTimeout())));
  }

  /** Adds a record that fits its topic to a batch. */
  Delivery add(Topic topic, ProducerRecord record, int recordBytes, long timestampMs) {
    int fullBatchBytes = Math.min(config.batchBytesMax(), topic.batchBytesMax);
    Partition partition = topic.partitionFor(record, recordBytes, fullBatchBytes);
    Batch batch = partition.batchWithRoom(recordBytes, fullBatchBytes);
    long chargedBytes = Batch.DELIVERY_BYTES;
    if (batch == null) {
      long now = clockNanos.getAsLong();
      batch = partition.open(recordBytes, now + Time.nanos(config.deliveryTimeout()));
      chargedBytes += BatchFormat.HEADER_BYTES;
      lineUp(partition);
      if (now - topic.describedAtNanos > DESCRIPTION_NANOS_MAX) {
        lookUp(topic.name);
      }
    }
    int index = batch.records.recordCount();
    int sizeBytes = batch.records.add(timestampMs, record.key(), record.value(), record.headers());
    chargedBytes += sizeBytes;
    batch.chargedBytes += chargedBytes;
    bufferedBytes += chargedBytes;
    return new Delivery(batch, index, sizeBytes);
  }

  private void settle(Batch batch) {
    bufferedBytes -= batch.chargedBytes;
    onSettled.accept(batch);
  }

  private void lineUp(Partition partition) {
    if (partition.peek() != null) {
      line.add(partition);
    }
  }

  /** False if {@link #pollRequest} is sure to return null. */
  boolean maySend() {
    return inFlight.size() < REQUESTS_IN_FLIGHT_MAX && !(line.isEmpty() && lookups.isEmpty());
  }

  /** The next request to send, or null. */
  Request pollRequest() {
    if (!maySend()) {
      return null;
    }
    for (Lookup lookup : lookups.values()) {
      if (!lookup.isSent) {
        lookup.isSent = true;
        inFlight.add(new Sent(lookup, List.of(), Long.MAX_VALUE));
        return new Request(Request.METADATA).bool(true).int32(1).string(lookup.topic);
      }
    }
    return pollProduce();
  }

  private Request pollProduce() {
    List<Partition> partitions = new ArrayList<>();
    int requestBytes = 0;
    for (var waiting = line.iterator(); waiting.hasNext(); waiting.remove()) {
      Partition partition = waiting.next();
      Batch batch = partition.peek();
      if (batch != null) {
        int bytes =
            requestBytes + 16 + partition.place.topic().length() + batch.records.sizeBytes();
        if (requestBytes > 0
            && (bytes > REQUEST_BYTES_MAX || partitions.size() == REQUEST_BATCHES_MAX)) {
          break;
        }
        requestBytes = bytes;
        partitions.add(partition);
      }
    }
    if (partitions.isEmpty()) {
      return null;
    }
    partitions.sort(Comparator.comparing(partition -> partition.place));
    List<Batch> batches = new ArrayList<>(partitions.size());
    long deadlineNanos = Long.MAX_VALUE;
    for (Partition partition : partitions) {
      Batch batch = partition.poll();
      batches.add(batch);
      deadlineNanos = Math.min(deadlineNanos, batch.deadlineNanos);
      lineUp(partition);
    }
    inFlight.add(new Sent(null, partitions, deadlineNanos));
    Request request = new Request(Request.PRODUCE, 4 + requestBytes);
    return request.byTopic(
        batches, batch -> batch.place, batch -> request.bytes(batch.records.view()));
  }

  /** Takes the reply to the oldest request. After an exception, give up the connection. */
  void handleReply(Reply reply) throws StreamFlowException {
    Sent sent = inFlight.element();
    if (sent.lookup != null) {
      handleDescription(sent.lookup, reply);
    } else {
      List<Outcome> answers = reply.outcomes(sent.partitions.size());
      for (int index = 0; index < answers.size(); index++) {
        handleAnswer(sent.partitions.get(index), answers.get(index));
      }
    }
    inFlight.remove();
    outage = null;
  }

  private void handleAnswer(Partition partition, Outcome answer) {
    int code = answer.failure() == null ? ErrorCode.NONE : answer.failure().code();
    if (code == ErrorCode.UNKNOWN_TOPIC_OR_PARTITION
        || code == ErrorCode.INVALID_MESSAGE_SIZE
        || code == ErrorCode.OUT_OF_SEQUENCE) {
      topics.get(partition.place.topic()).isOutdated = true;
    }
    partition.handleAnswer(answer);
    lineUp(partition);
  }

  private void handleDescription(Lookup lookup, Reply reply) throws StreamFlowException {
    StreamFlowException failure = reply.status();
    if (failure == null) {
      reply.int32(); // The one topic that was asked for.
      failure = reply.status();
    }
    if (failure == null) {
      reply.string();
      int partitionCount = reply.int32();
      int batchBytesMax = reply.int32();
      if (partitionCount < 1) {
        throw Reply.malformed("a topic has no partitions");
      }
      // Short-lived producers must not all start at the same partition.
      Topic topic = topics.computeIfAbsent(lookup.topic, name -> new Topic(name, (int) producerId));
      topic.describe(
          partitionCount, batchBytesMax, place -> new Partition(place, producerId, this::settle));
      topic.describedAtNanos = clockNanos.getAsLong();
    }
    if (failure == null || !failure.isRetriable()) {
      finish(lookup, failure);
    }
  }

  private void finish(Lookup lookup, StreamFlowException failure) {
    lookup.isDone = true;
    lookup.failure = failure;
    lookups.remove(lookup.topic, lookup);
  }

  /** Takes the news that the connection is lost, or could not be opened. */
  void handleDisconnect(StreamFlowException cause) {
    inFlight.forEach(
        sent -> sent.partitions.forEach(partition -> partition.handleLostAnswer(cause)));
    inFlight.clear();
    outage = cause;
  }

  void handleTick() {
    long now = clockNanos.getAsLong();
    for (Lookup lookup : List.copyOf(lookups.values())) {
      lookup.isSent = inFlight.stream().anyMatch(sent -> sent.lookup == lookup);
      if (!lookup.isSent && lookup.deadlineNanos <= now) {
        finish(
            lookup,
            new StreamFlowException(
                Kind.TIMED_OUT, "timed out looking up " + lookup.topic, outage));
      }
    }
    for (Topic topic : topics.values()) {
      for (Partition partition : topic.partitions) {
        partition.handleTick(now, outage);
        lineUp(partition);
      }
    }
  }

  /** Whether a batch in flight is overdue. Only giving up the connection lets it fail. */
  boolean isStalled() {
    long now = clockNanos.getAsLong();
    return inFlight.stream().anyMatch(sent -> sent.deadlineNanos <= now);
  }

  boolean isBusy() {
    return bufferedBytes > 0 || !lookups.isEmpty();
  }

  long bufferedBytes() {
    return bufferedBytes;
  }

  StreamFlowException outage() {
    return outage;
  }

  List<Batch> unsettled() {
    return topics.values().stream()
        .flatMap(topic -> topic.partitions.stream())
        .flatMap(Partition::unsettled)
        .toList();
  }

  /** Fails everything, for good. */
  void abort(StreamFlowException cause) {
    topics.values().forEach(topic -> topic.partitions.forEach(partition -> partition.abort(cause)));
    lookups.clear();
    inFlight.clear();
  }
}
