package com.streamflow.client.internal;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.streamflow.common.model.TopicPartition;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.ToLongFunction;

/** Builds one request frame of protocol version 2. */
public final class Request {
  public static final short PRODUCE = 0;
  public static final short FETCH = 1;
  public static final short OFFSET_COMMIT = 2;
  public static final short METADATA = 3;
  public static final short OFFSET_FETCH = 4;
  public static final short HEARTBEAT = 5;
  public static final short JOIN_GROUP = 6;
  public static final short LEAVE_GROUP = 7;
  public static final short HELLO = 1000;
  public static final short LIST_OFFSETS = 1001;
  static final short VERSION = 2;

  private final short key;
  private ByteBuffer buffer;

  public Request(short key) {
    this(key, 248);
  }

  public Request(short key, int expectedBytes) {
    this.key = key;
    buffer = ByteBuffer.allocate(8 + expectedBytes).putInt(0).putShort(key).putShort(VERSION);
  }

  private ByteBuffer room(int bytes) {
    if (buffer.remaining() < bytes) {
      buffer = ByteBuffer.allocate(2 * buffer.position() + bytes).put(buffer.flip());
    }
    return buffer;
  }

  public Request bool(boolean value) {
    room(1).put((byte) (value ? 1 : 0));
    return this;
  }

  public Request int32(int value) {
    room(4).putInt(value);
    return this;
  }

  public Request bytes(ByteBuffer value) {
    room(4 + value.remaining()).putInt(value.remaining()).put(value);
    return this;
  }

  /** The text may be null. */
  public Request string(String text) {
    return text == null ? int32(-1) : bytes(ByteBuffer.wrap(text.getBytes(UTF_8)));
  }

  /** Writes items as a list of topics, each with a list of partitions, keeping their order. */
  public <T> Request byTopic(List<T> items, Function<T, TopicPartition> place, Consumer<T> rest) {
    List<List<T>> runs = new ArrayList<>();
    String topic = null;
    for (T item : items) {
      if (!place.apply(item).topic().equals(topic)) {
        topic = place.apply(item).topic();
        runs.add(new ArrayList<>());
      }
      runs.get(runs.size() - 1).add(item);
    }
    int32(runs.size());
    for (List<T> run : runs) {
      string(place.apply(run.get(0)).topic()).int32(run.size());
      for (T item : run) {
        int32(place.apply(item).partition());
        rest.accept(item);
      }
    }
    return this;
  }

  /** Writes partitions, each with an offset or a time. */
  public Request positions(List<TopicPartition> partitions, ToLongFunction<TopicPartition> at) {
    return byTopic(partitions, place -> place, place -> room(8).putLong(at.applyAsLong(place)));
  }

  short key() {
    return key;
  }

  ByteBuffer frame() {
    return buffer.duplicate().flip().putInt(0, buffer.position() - 4);
  }
}
