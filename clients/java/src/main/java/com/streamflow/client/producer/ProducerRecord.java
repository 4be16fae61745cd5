package com.streamflow.client.producer;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.streamflow.common.model.Header;
import java.util.List;
import java.util.Objects;

/**
 * A record to send. Sending copies its arrays, so they may be reused afterwards.
 *
 * @param topic the topic's name
 * @param partition null to let the key choose
 * @param timestampMs milliseconds since the Unix epoch, or null for the time of sending
 * @param key any bytes, or null
 * @param value any bytes, or null
 * @param headers kept in this order
 */
public record ProducerRecord(
    String topic,
    Integer partition,
    Long timestampMs,
    byte[] key,
    byte[] value,
    List<Header> headers) {
  /** Refuses a null topic. */
  public ProducerRecord {
    Objects.requireNonNull(topic, "topic");
    headers = List.copyOf(headers);
  }

  /** {@return a record of text, in UTF-8} The key and the value may be null. */
  public static ProducerRecord of(String topic, String key, String value) {
    return ofBytes(
        topic,
        key == null ? null : key.getBytes(UTF_8),
        value == null ? null : value.getBytes(UTF_8));
  }

  /** {@return a record of bytes} The key and the value may be null. */
  public static ProducerRecord ofBytes(String topic, byte[] key, byte[] value) {
    return new ProducerRecord(topic, null, null, key, value, List.of());
  }

  /** {@return this record for the given partition, whatever its key} */
  public ProducerRecord withPartition(int partition) {
    return new ProducerRecord(topic, partition, timestampMs, key, value, headers);
  }

  /** {@return this record with the given time, in milliseconds since the Unix epoch} */
  public ProducerRecord withTimestampMs(long timestampMs) {
    return new ProducerRecord(topic, partition, timestampMs, key, value, headers);
  }

  /** {@return this record with the given headers in place of its own} */
  public ProducerRecord withHeaders(Header... headers) {
    return new ProducerRecord(topic, partition, timestampMs, key, value, List.of(headers));
  }
}
