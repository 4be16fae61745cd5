package com.streamflow.client.internal;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.streamflow.common.model.Header;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;

/** Collects records into one batch. The caller keeps it within its topic's size limit. */
public final class BatchBuilder {
  /** A record's length, attributes, timestamp and offset, each at its longest. */
  public static final int FRAMING_BYTES_MAX = 5 + 1 + 10 + 5;

  private byte[] bytes;
  private int size = BatchFormat.HEADER_BYTES;
  private int recordCount;
  private long baseTimestampMs;
  private long maxTimestampMs = Long.MIN_VALUE;

  public BatchBuilder(int expectedRecordBytes) {
    bytes = new byte[size + expectedRecordBytes];
  }

  /** The size of a record without its framing. */
  public static long contentBytes(byte[] key, byte[] value, List<Header> headers) {
    long total = fieldBytes(key) + fieldBytes(value) + varintBytes(headers.size());
    for (int index = 0; index < headers.size(); index++) {
      Header header = headers.get(index);
      total += fieldBytes(header.name().getBytes(UTF_8)) + fieldBytes(header.value());
    }
    return total;
  }

  /** Adds a record, and returns its size. */
  public int add(long timestampMs, byte[] key, byte[] value, List<Header> headers) {
    if (recordCount == 0) {
      baseTimestampMs = timestampMs;
    }
    long timestampDelta = timestampMs - baseTimestampMs;
    int length =
        1
            + varintBytes(timestampDelta)
            + varintBytes(recordCount)
            + Math.toIntExact(contentBytes(key, value, headers));
    int recordBytes = varintBytes(length) + length;
    if (bytes.length - size < recordBytes) {
      bytes = Arrays.copyOf(bytes, Math.max(2 * size, size + recordBytes));
    }
    putVarint(length);
    bytes[size++] = 0;
    putVarint(timestampDelta);
    putVarint(recordCount++);
    putField(key);
    putField(value);
    putVarint(headers.size());
    for (int index = 0; index < headers.size(); index++) {
      putField(headers.get(index).name().getBytes(UTF_8));
      putField(headers.get(index).value());
    }
    maxTimestampMs = Math.max(maxTimestampMs, timestampMs);
    return recordBytes;
  }

  public int recordCount() {
    return recordCount;
  }

  /** The size so far, header included. */
  public int sizeBytes() {
    return size;
  }

  /** Fills in the header. A second call replaces the producer's stamp. */
  public void seal(long producerId, short epoch, int sequence) {
    ByteBuffer batch = view();
    batch
        .putInt(BatchFormat.LENGTH, size - BatchFormat.LEADER_EPOCH)
        .putInt(BatchFormat.LEADER_EPOCH, -1)
        .put(BatchFormat.MAGIC, (byte) 2)
        .putInt(BatchFormat.LAST_OFFSET_DELTA, recordCount - 1)
        .putLong(BatchFormat.BASE_TIMESTAMP, baseTimestampMs)
        .putLong(BatchFormat.MAX_TIMESTAMP, maxTimestampMs)
        .putLong(BatchFormat.PRODUCER_ID, producerId)
        .putShort(BatchFormat.PRODUCER_EPOCH, epoch)
        .putInt(BatchFormat.BASE_SEQUENCE, sequence)
        .putInt(BatchFormat.RECORD_COUNT, recordCount);
    batch.putInt(BatchFormat.CRC, BatchFormat.checksum(batch));
  }

  /** The batch's bytes, not copied. */
  public ByteBuffer view() {
    return ByteBuffer.wrap(bytes, 0, size);
  }

  private static long fieldBytes(byte[] field) {
    return field == null ? 1 : (long) varintBytes(field.length) + field.length;
  }

  private static long zigzag(long value) {
    return (value << 1) ^ (value >> 63);
  }

  private static int varintBytes(long value) {
    return (70 - Long.numberOfLeadingZeros(zigzag(value) | 1)) / 7;
  }

  private void putField(byte[] field) {
    putVarint(field == null ? -1 : field.length);
    if (field != null) {
      System.arraycopy(field, 0, bytes, size, field.length);
      size += field.length;
    }
  }

  private void putVarint(long value) {
    long rest = zigzag(value);
    for (; (rest & ~0x7fL) != 0; rest >>>= 7) {
      bytes[size++] = (byte) (rest | 0x80);
    }
    bytes[size++] = (byte) rest;
  }
}
