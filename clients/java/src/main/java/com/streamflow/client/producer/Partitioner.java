package com.streamflow.client.producer;

/** Places keys by Kafka's murmur2 rule, as every StreamFlow client does. */
final class Partitioner {
  private static final int SEED = 0x9747b28c;
  private static final int MULTIPLIER = 0x5bd1e995;

  private Partitioner() {}

  static int partitionOf(byte[] key, int partitionCount) {
    int hash = SEED ^ key.length;
    int at = 0;
    for (; key.length - at >= 4; at += 4) {
      int word = littleEndian(key, at, 4) * MULTIPLIER;
      hash = (hash * MULTIPLIER) ^ ((word ^ (word >>> 24)) * MULTIPLIER);
    }
    if (at < key.length) {
      hash = (hash ^ littleEndian(key, at, key.length - at)) * MULTIPLIER;
    }
    hash = (hash ^ (hash >>> 13)) * MULTIPLIER;
    return ((hash ^ (hash >>> 15)) & Integer.MAX_VALUE) % partitionCount;
  }

  private static int littleEndian(byte[] bytes, int at, int count) {
    int word = 0;
    for (int index = 0; index < count; index++) {
      word |= (bytes[at + index] & 0xff) << (8 * index);
    }
    return word;
  }
}
