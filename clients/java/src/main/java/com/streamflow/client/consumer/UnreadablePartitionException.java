package com.streamflow.client.consumer;

import com.streamflow.client.StreamFlowException;
import com.streamflow.common.model.TopicPartition;

/** A partition cannot be read. Polling tries the same offset again, until a seek moves it. */
public final class UnreadablePartitionException extends StreamFlowException {
  private static final long serialVersionUID = 1;

  private final String topic;
  private final int partition;
  private final long offset;

  UnreadablePartitionException(TopicPartition place, long offset, StreamFlowException cause) {
    super(cause.kind(), "cannot read " + place + " at offset " + offset, cause);
    this.topic = place.topic();
    this.partition = place.partition();
    this.offset = offset;
  }

  /** {@return the partition's topic} */
  public String topic() {
    return topic;
  }

  /** {@return the partition} */
  public int partition() {
    return partition;
  }

  /** {@return the first offset that was not delivered} */
  public long offset() {
    return offset;
  }
}
