package com.streamflow.common.model;

import java.util.Objects;

/**
 * One partition of a topic. Sorts by topic, then by number.
 *
 * @param topic the topic's name
 * @param partition counts from 0
 */
public record TopicPartition(String topic, int partition) implements Comparable<TopicPartition> {
  /** Refuses a null topic. */
  public TopicPartition {
    Objects.requireNonNull(topic, "topic");
  }

  @Override
  public int compareTo(TopicPartition other) {
    int byTopic = topic.compareTo(other.topic);
    return byTopic != 0 ? byTopic : Integer.compare(partition, other.partition);
  }

  @Override
  public String toString() {
    return "partition " + partition + " of " + topic;
  }
}
