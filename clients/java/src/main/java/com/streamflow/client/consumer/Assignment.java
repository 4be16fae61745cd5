package com.streamflow.client.consumer;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.internal.Reply;
import com.streamflow.client.internal.Request;
import com.streamflow.client.internal.StoredBatch;
import com.streamflow.common.model.Message;
import com.streamflow.common.model.TopicPartition;
import java.nio.ByteBuffer;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.SortedMap;
import java.util.TreeMap;
import java.util.TreeSet;

/** The consumer's state machine: where each partition stands, and what has been fetched for it. */
final class Assignment {
  private static final int FETCH_WAIT_MS = 5_000;

  /** With many partitions, a fetch brings this much of a few rather than a little of each. */
  private static final int PARTITION_BYTES_MIN = 1 << 20;

  private static final class Cursor {
    final TopicPartition place;

    /** The next offset for the caller. */
    long position;

    /** The next offset to fetch. What lies between the two is buffered. */
    long fetchOffset;

    /** Whether it is a poll that put the position where it is. */
    boolean isCommittable;

    /** No commit above this is the consumer's own. */
    long ownOffsetMax = -1;

    /** Rises with each move, which voids whatever was fetched before. */
    int version;

    Cursor(TopicPartition place) {
      this.place = place;
    }

    void moveTo(long offset) {
      position = offset;
      fetchOffset = offset;
      version++;
    }
  }

  /** A partition's part in one fetch. */
  private record Wanted(Cursor cursor, int version) {
    boolean isVoid() {
      return version != cursor.version;
    }
  }

  /** A batch, or a failure that waits its turn so that the records before it come first. */
  private record Fetched(Wanted wanted, StoredBatch batch, StreamFlowException failure) {}

  private final TreeMap<TopicPartition, Cursor> cursors = new TreeMap<>();
  private final ArrayDeque<Fetched> fetched = new ArrayDeque<>();

  /** The first fetched batch's records that the caller has not had, once it has been decoded. */
  private List<Message> opened;

  private int openedTaken;

  /** What the fetch in flight asked for, in its order, or null. */
  private List<Wanted> inFlight;

  /** The fetch in flight leaves out an offset that is wanted now. */
  private boolean isFetchOutdated;

  /** The next fetch lists this last. Only the first partition with records is sure to be served. */
  private TopicPartition servedFirst;

  Set<TopicPartition> partitions() {
    return Collections.unmodifiableSet(new TreeSet<>(cursors.keySet()));
  }

  boolean has(TopicPartition place) {
    return cursors.containsKey(place);
  }

  private Cursor cursor(TopicPartition place) {
    if (!has(place)) {
      throw new IllegalStateException(place + " is not assigned to this consumer");
    }
    return cursors.get(place);
  }

  long position(TopicPartition place) {
    return cursor(place).position;
  }

  void seek(TopicPartition place, long offset) {
    Cursor cursor = cursor(place);
    cursor.moveTo(offset);
    cursor.isCommittable = false;
    isFetchOutdated = true;
  }

  /**
   * Starts a partition at an offset. One that is assigned already moves only if the offset is
   * another member's commit, as it is when the partition has been away and back unnoticed.
   */
  void resume(TopicPartition place, long offset) {
    Cursor cursor = cursors.computeIfAbsent(place, Cursor::new);
    if (offset > cursor.ownOffsetMax) {
      seek(place, cursor.ownOffsetMax < 0 ? offset : Math.max(offset, cursor.position));
      cursor.ownOffsetMax = offset;
    }
  }

  /** Drops all other partitions, with what was fetched for them. */
  void retain(Set<TopicPartition> kept) {
    for (TopicPartition place : partitions()) {
      if (!kept.contains(place)) {
        cursors.remove(place).version++;
      }
    }
  }

  /** The offset after what {@link #take} has returned, in each partition not moved since. */
  SortedMap<TopicPartition, Long> committable() {
    SortedMap<TopicPartition, Long> offsets = new TreeMap<>();
    for (Cursor cursor : cursors.values()) {
      if (cursor.isCommittable) {
        offsets.put(cursor.place, cursor.position);
      }
    }
    return offsets;
  }

  boolean isEmpty() {
    return cursors.isEmpty();
  }

  boolean isFetching() {
    return inFlight != null;
  }

  boolean isFetchOutdated() {
    return isFetching() && isFetchOutdated;
  }

  void abandonFetch() {
    inFlight = null;
  }

  Request startFetch(int bytesMax) {
    Map<TopicPartition, Cursor> last =
        servedFirst == null ? Map.of() : cursors.headMap(servedFirst, true);
    List<TopicPartition> places = new ArrayList<>(cursors.keySet());
    Collections.rotate(places, -last.size());
    inFlight =
        places.stream()
            .map(cursors::get)
            .map(cursor -> new Wanted(cursor, cursor.version))
            .toList();
    isFetchOutdated = false;
    return new Request(Request.FETCH)
        .int32(FETCH_WAIT_MS)
        .int32(bytesMax)
        .int32(Math.max(bytesMax / places.size(), PARTITION_BYTES_MIN))
        .positions(places, place -> cursors.get(place).fetchOffset);
  }

  /** Throws if the fetch failed as a whole, or brought nothing but reasons to try again. */
  void handleReply(Reply reply) throws StreamFlowException {
    List<Wanted> asked = inFlight;
    inFlight = null;
    StreamFlowException setback = null;
    boolean isFirst = true;
    for (int count = reply.check().int32(); count > 0; count--) {
      int index = reply.int32();
      StreamFlowException failure = reply.status();
      reply.int64(); // The partition's end.
      ByteBuffer batches = reply.bytes();
      if (index < 0 || index >= asked.size()) {
        throw Reply.malformed("it does not list what the request did");
      }
      Wanted wanted = asked.get(index);
      if (failure == null && isFirst) {
        servedFirst = wanted.cursor.place;
        isFirst = false;
      }
      if (wanted.isVoid()) {
        continue;
      }
      if (failure == null) {
        buffer(wanted, batches);
      } else if (failure.isRetriable()) {
        setback = failure;
      } else {
        fetched.add(new Fetched(wanted, null, failure));
      }
    }
    if (setback != null && fetched.isEmpty()) {
      throw setback;
    }
  }

  private void buffer(Wanted wanted, ByteBuffer batches) {
    try {
      while (batches.hasRemaining()) {
        StoredBatch batch = StoredBatch.split(batches);
        wanted.cursor.fetchOffset = Math.max(wanted.cursor.fetchOffset, batch.endOffset());
        fetched.add(new Fetched(wanted, batch, null));
      }
    } catch (StreamFlowException damage) {
      fetched.add(new Fetched(wanted, null, damage));
    }
  }

  boolean hasFetched() {
    return !fetched.isEmpty();
  }

  /** Up to {@code recordsMax} fetched records. The positions move past them. */
  List<Message> take(int recordsMax) throws UnreadablePartitionException {
    List<Message> taken = new ArrayList<>();
    while (taken.size() < recordsMax && hasFetched()) {
      Fetched next = fetched.element();
      Cursor cursor = next.wanted.cursor;
      try {
        if (next.wanted.isVoid() || takeFrom(next, recordsMax - taken.size(), taken)) {
          fetched.remove();
          opened = null;
        }
      } catch (StreamFlowException cause) {
        if (!taken.isEmpty()) {
          break;
        }
        cursor.moveTo(cursor.position);
        // The fetch in flight is kept, or else the other partitions would never be served.
        throw new UnreadablePartitionException(cursor.place, cursor.position, cause);
      }
    }
    return taken;
  }

  /** Returns whether the batch is used up. */
  private boolean takeFrom(Fetched next, int recordsMax, List<Message> taken)
      throws StreamFlowException {
    if (next.failure != null) {
      throw next.failure;
    }
    Cursor cursor = next.wanted.cursor;
    if (opened == null) {
      opened = next.batch.messages(cursor.place, cursor.position);
      openedTaken = 0;
    }
    int count = Math.min(recordsMax, opened.size() - openedTaken);
    taken.addAll(opened.subList(openedTaken, openedTaken + count));
    openedTaken += count;
    boolean isUsedUp = openedTaken == opened.size();
    // Compaction may have removed the batch's last records.
    long nextOffset = isUsedUp ? next.batch.endOffset() : opened.get(openedTaken).getOffset();
    cursor.position = Math.max(cursor.position, nextOffset);
    cursor.ownOffsetMax = Math.max(cursor.ownOffsetMax, cursor.position);
    cursor.isCommittable |= count > 0;
    return isUsedUp;
  }
}
