package com.streamflow.client.producer;

import com.streamflow.client.ErrorCode;
import com.streamflow.client.StreamFlowException;
import com.streamflow.client.internal.BatchFormat;
import com.streamflow.common.model.TopicPartition;
import java.util.ArrayList;
import java.util.List;
import java.util.function.Function;

/** A topic as the broker last described it, which decides where a record goes. */
final class Topic {
  final String name;

  /** Never shrinks, since a topic that is created again may have fewer. */
  final List<Partition> partitions = new ArrayList<>();

  /** A refusal suggests that the topic has changed, so records wait for a new description. */
  boolean isOutdated;

  long describedAtNanos;
  int batchBytesMax;
  private int partitionCount;

  /** Where records without a key go, until the batch there is full or sent. */
  private int sticky;

  Topic(String name, int sticky) {
    this.name = name;
    this.sticky = sticky;
  }

  void describe(
      int partitionCount, int batchBytesMax, Function<TopicPartition, Partition> newPartition) {
    while (partitions.size() < partitionCount) {
      partitions.add(newPartition.apply(new TopicPartition(name, partitions.size())));
    }
    this.partitionCount = partitionCount;
    this.batchBytesMax = batchBytesMax;
    sticky = Math.floorMod(sticky, partitionCount);
    isOutdated = false;
  }

  /** Why the topic cannot take the record, or null. */
  StreamFlowException misfit(ProducerRecord record, long recordBytes) {
    long bytes = BatchFormat.HEADER_BYTES + recordBytes;
    if (bytes > batchBytesMax) {
      return new StreamFlowException(
          ErrorCode.INVALID_MESSAGE_SIZE,
          "the record needs "
              + bytes
              + " bytes, and the topic's max.message.bytes is "
              + batchBytesMax);
    }
    Integer number = record.partition();
    if (number != null && (number < 0 || number >= partitionCount)) {
      return new StreamFlowException(
          ErrorCode.UNKNOWN_TOPIC_OR_PARTITION,
          "there is no partition " + number + ": the topic has " + partitionCount);
    }
    return null;
  }

  Partition partitionFor(ProducerRecord record, int recordBytes, int fullBatchBytes) {
    if (record.partition() != null) {
      return partitions.get(record.partition());
    }
    if (record.key() != null) {
      return partitions.get(Partitioner.partitionOf(record.key(), partitionCount));
    }
    if (partitions.get(sticky).batchWithRoom(recordBytes, fullBatchBytes) == null) {
      sticky = (sticky + 1) % partitionCount;
    }
    return partitions.get(sticky);
  }
}
