package com.streamflow.client.consumer;

import com.streamflow.common.model.TopicPartition;
import java.util.Set;

/**
 * Hears of changes to a group member's partitions. It is called from inside {@code poll}, and may
 * commit and seek, but not poll. If it throws, the change still happens, and then {@code poll}
 * throws the same.
 */
public interface RebalanceListener {
  /** The member is about to join again and may lose any of {@code held}. Commit now. */
  default void beforeRejoin(Set<TopicPartition> held) throws Exception {}

  /** The member has joined, and reads {@code held} from now on. */
  default void onAssigned(Set<TopicPartition> held) throws Exception {}

  /** The group has put the member out. Others may be reading {@code lost}: too late to commit. */
  default void onLost(Set<TopicPartition> lost) throws Exception {}
}
