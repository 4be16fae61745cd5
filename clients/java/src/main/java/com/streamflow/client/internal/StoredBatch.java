package com.streamflow.client.internal;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.StreamFlowException.Kind;
import com.streamflow.common.model.Header;
import com.streamflow.common.model.Message;
import com.streamflow.common.model.TopicPartition;
import java.io.IOException;
import java.nio.BufferUnderflowException;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** One fetched batch, whose length, format and checksum have been verified. */
public final class StoredBatch {
  private static final int COMPRESSION_MASK = 0b111;
  private static final int APPEND_TIME = 0b1000;

  private final ByteBuffer bytes;

  private StoredBatch(ByteBuffer bytes) {
    this.bytes = bytes;
  }

  /** Takes the first batch off {@code batches}. */
  public static StoredBatch split(ByteBuffer batches) throws StreamFlowException {
    int start = batches.position();
    long size =
        batches.remaining() < BatchFormat.HEADER_BYTES
            ? 0
            : BatchFormat.LEADER_EPOCH + (long) batches.getInt(start + BatchFormat.LENGTH);
    if (size < BatchFormat.HEADER_BYTES || size > batches.remaining()) {
      throw damaged("the batch's length field does not match its size");
    }
    ByteBuffer bytes = batches.slice(start, (int) size);
    batches.position(start + (int) size);
    if (bytes.get(BatchFormat.MAGIC) != 2) {
      throw damaged("the batch is not in format 2");
    }
    if (bytes.getInt(BatchFormat.CRC) != BatchFormat.checksum(bytes)) {
      throw damaged("the batch's checksum does not match its content");
    }
    return new StoredBatch(bytes);
  }

  /** The offset after the last that the batch spans. Compaction may have removed that record. */
  public long endOffset() {
    return bytes.getLong(BatchFormat.BASE_OFFSET) + bytes.getInt(BatchFormat.LAST_OFFSET_DELTA) + 1;
  }

  /** The records at {@code fromOffset} and after it. */
  public List<Message> messages(TopicPartition source, long fromOffset) throws StreamFlowException {
    ByteBuffer rest = records();
    int claimed = bytes.getInt(BatchFormat.RECORD_COUNT);
    List<Message> messages = new ArrayList<>(Math.max(0, Math.min(claimed, rest.remaining())));
    try {
      while (rest.hasRemaining()) {
        Message message = record(source, rest);
        if (message.getOffset() >= fromOffset) {
          messages.add(message);
        }
      }
    } catch (BufferUnderflowException truncated) {
      throw malformed();
    }
    return messages;
  }

  private ByteBuffer records() throws StreamFlowException {
    ByteBuffer stored = bytes.duplicate().position(BatchFormat.HEADER_BYTES);
    int codec = bytes.getShort(BatchFormat.ATTRIBUTES) & COMPRESSION_MASK;
    try {
      return codec == 0 ? stored : Compression.expand(codec, stored);
    } catch (IOException cause) {
      String what = "the batch cannot be expanded: " + cause.getMessage();
      throw new StreamFlowException(Kind.DAMAGED, what, cause);
    }
  }

  private Message record(TopicPartition source, ByteBuffer rest) throws StreamFlowException {
    long length = varint(rest);
    long end = rest.position() + length;
    rest.get(); // The record's attributes, which have no use.
    long timestampMs = bytes.getLong(BatchFormat.BASE_TIMESTAMP) + varint(rest);
    if ((bytes.getShort(BatchFormat.ATTRIBUTES) & APPEND_TIME) != 0) {
      timestampMs = bytes.getLong(BatchFormat.MAX_TIMESTAMP);
    }
    long offset = bytes.getLong(BatchFormat.BASE_OFFSET) + varint(rest);
    byte[] key = field(rest);
    byte[] value = field(rest);
    long headerCount = varint(rest);
    List<Header> headers = headerCount == 0 ? List.of() : new ArrayList<>();
    for (long index = 0; index < headerCount; index++) {
      byte[] name = field(rest);
      if (name == null) {
        throw malformed();
      }
      headers.add(new Header(new String(name, UTF_8), field(rest)));
    }
    if (headerCount < 0 || rest.position() != end) {
      throw malformed();
    }
    return new Message(source, offset, timestampMs, key, value, headers);
  }

  private static byte[] field(ByteBuffer rest) throws StreamFlowException {
    long length = varint(rest);
    if (length == -1) {
      return null;
    }
    if (length < 0 || length > rest.remaining()) {
      throw malformed();
    }
    byte[] field = new byte[(int) length];
    rest.get(field);
    return field;
  }

  private static long varint(ByteBuffer rest) throws StreamFlowException {
    long zigzag = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      byte next = rest.get();
      zigzag |= (next & 0x7fL) << shift;
      if (next >= 0) {
        return (zigzag >>> 1) ^ -(zigzag & 1);
      }
    }
    throw malformed();
  }

  private static StreamFlowException malformed() {
    return damaged("a record in the batch is malformed");
  }

  private static StreamFlowException damaged(String what) {
    return new StreamFlowException(Kind.DAMAGED, what, null);
  }
}
