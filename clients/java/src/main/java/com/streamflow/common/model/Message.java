package com.streamflow.common.model;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.List;

/** A record that a consumer has read. */
public final class Message {
  private final TopicPartition source;
  private final long offset;
  private final long timestampMs;
  private final byte[] key;
  private final byte[] value;
  private final List<Header> headers;

  /** Makes a message that owns the given arrays. The key and the value may be null. */
  public Message(
      TopicPartition source,
      long offset,
      long timestampMs,
      byte[] key,
      byte[] value,
      List<Header> headers) {
    this.source = source;
    this.offset = offset;
    this.timestampMs = timestampMs;
    this.key = key;
    this.value = value;
    this.headers = List.copyOf(headers);
  }

  /** {@return the topic that the record is in} */
  public String getTopic() {
    return source.topic();
  }

  /** {@return the partition that the record is in} */
  public int getPartition() {
    return source.partition();
  }

  /** {@return the record's place in its partition} */
  public long getOffset() {
    return offset;
  }

  /** {@return milliseconds since the Unix epoch, as the producer gave them} */
  public long getTimestamp() {
    return timestampMs;
  }

  /** {@return the key read as UTF-8, or null} */
  public String getKey() {
    return key == null ? null : new String(key, UTF_8);
  }

  /** {@return the value read as UTF-8, or null} */
  public String getValue() {
    return value == null ? null : new String(value, UTF_8);
  }

  /** {@return the key as it was sent, or null} Each call gives the same array. */
  public byte[] getKeyBytes() {
    return key;
  }

  /** {@return the value as it was sent, or null} Each call gives the same array. */
  public byte[] getValueBytes() {
    return value;
  }

  /** {@return the headers, in the producer's order} */
  public List<Header> getHeaders() {
    return headers;
  }

  @Override
  public String toString() {
    return "message at offset " + offset + " in " + source;
  }
}
