package com.streamflow.client.internal;

import java.nio.ByteBuffer;
import java.util.zip.CRC32C;

/** Where the fields are in a record batch: Kafka's format 2. */
public final class BatchFormat {
  public static final int HEADER_BYTES = 61;

  static final int BASE_OFFSET = 0;

  /** The length counts from {@link #LEADER_EPOCH}. */
  static final int LENGTH = 8;

  static final int LEADER_EPOCH = 12;
  static final int MAGIC = 16;
  static final int CRC = 17;
  static final int ATTRIBUTES = 21;
  static final int LAST_OFFSET_DELTA = 23;
  static final int BASE_TIMESTAMP = 27;
  static final int MAX_TIMESTAMP = 35;
  static final int PRODUCER_ID = 43;
  static final int PRODUCER_EPOCH = 51;
  static final int BASE_SEQUENCE = 53;
  static final int RECORD_COUNT = 57;

  private BatchFormat() {}

  static int checksum(ByteBuffer batch) {
    CRC32C crc = new CRC32C();
    crc.update(batch.slice(ATTRIBUTES, batch.limit() - ATTRIBUTES));
    return (int) crc.getValue();
  }
}
