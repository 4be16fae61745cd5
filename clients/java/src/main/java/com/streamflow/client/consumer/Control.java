package com.streamflow.client.consumer;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.internal.Address;
import com.streamflow.client.internal.Backoff;
import com.streamflow.client.internal.Connection;
import com.streamflow.client.internal.Link;
import com.streamflow.client.internal.Request;
import com.streamflow.common.model.TopicPartition;
import java.time.Duration;
import java.util.List;
import java.util.SortedMap;
import java.util.TreeMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/** Looks up and commits offsets, on a connection that no fetch can hold up. */
final class Control implements AutoCloseable {
  static final long TIME_LATEST = -1;
  static final long TIME_EARLIEST = -2;

  final Link link;
  private final String group;
  private final Duration retryTimeout;
  private final ExecutorService background =
      Executors.newSingleThreadExecutor(
          task -> {
            Thread thread = new Thread(task, "streamflow-commits");
            thread.setDaemon(true);
            return thread;
          });

  /** Commits that wait for the one in flight merge here, so they cannot pile up. */
  private SortedMap<TopicPartition, Long> queued = new TreeMap<>();

  private boolean isCommitting;

  /** The first failure of a background commit that the caller has not had. */
  private StreamFlowException unreported;

  Control(Address address, String group, Duration retryTimeout) {
    this.link = new Link(address, Connection.SILENCE_MAX, Backoff.PAUSE_MAX);
    this.group = group;
    this.retryTimeout = retryTimeout;
  }

  private long[] offsets(Request request, int count)
      throws StreamFlowException, InterruptedException {
    return link.call(request, retryTimeout, reply -> reply.offsets(count));
  }

  long[] offsetsAt(List<TopicPartition> places, long timeMs)
      throws StreamFlowException, InterruptedException {
    return offsets(
        new Request(Request.LIST_OFFSETS).positions(places, place -> timeMs), places.size());
  }

  /** The group's offset, or -1. */
  long committed(TopicPartition place) throws StreamFlowException, InterruptedException {
    if (group == null) {
      return -1;
    }
    return offsets(
        new Request(Request.OFFSET_FETCH).string(group).positions(List.of(place), ignored -> 0), 1)[
        0];
  }

  /** Assigns partitions at their committed offsets or, where that is -1, at their starts. */
  void resume(Assignment assignment, SortedMap<TopicPartition, Long> committed)
      throws StreamFlowException, InterruptedException {
    committed.forEach(
        (place, offset) -> {
          if (offset >= 0) {
            assignment.resume(place, offset);
          }
        });
    List<TopicPartition> fresh =
        committed.keySet().stream().filter(place -> !assignment.has(place)).toList();
    long[] starts = fresh.isEmpty() ? new long[0] : offsetsAt(fresh, TIME_EARLIEST);
    for (int index = 0; index < starts.length; index++) {
      assignment.resume(fresh.get(index), starts[index]);
    }
  }

  /** Commits as the session's member or, if that is null, as an outsider. */
  void commit(Session session, SortedMap<TopicPartition, Long> offsets)
      throws StreamFlowException, InterruptedException {
    if (offsets.isEmpty()) {
      return;
    }
    Request request = new Request(Request.OFFSET_COMMIT).string(group);
    request
        .string(session == null ? null : session.member)
        .int32(session == null ? 0 : session.generation());
    try {
      offsets(request.positions(List.copyOf(offsets.keySet()), offsets::get), offsets.size());
    } catch (StreamFlowException failure) {
      if (session != null) {
        session.handleCode(failure.code());
      }
      throw new StreamFlowException(failure.kind(), "the commit failed", failure);
    }
  }

  synchronized void commitInBackground(Session session, SortedMap<TopicPartition, Long> offsets) {
    queued.putAll(offsets);
    if (!isCommitting && !queued.isEmpty()) {
      isCommitting = true;
      background.execute(() -> drain(session));
    }
  }

  private void drain(Session session) {
    for (var offsets = takeQueued(); !offsets.isEmpty(); offsets = takeQueued()) {
      try {
        commit(session, offsets);
      } catch (StreamFlowException failure) {
        synchronized (this) {
          unreported = unreported == null ? failure : unreported;
        }
      } catch (InterruptedException closing) {
        // Only a close that was itself interrupted does this, and its caller knows.
        Thread.currentThread().interrupt();
      }
    }
  }

  private synchronized SortedMap<TopicPartition, Long> takeQueued() {
    SortedMap<TopicPartition, Long> offsets = queued;
    queued = new TreeMap<>();
    isCommitting = !offsets.isEmpty();
    notifyAll();
    return offsets;
  }

  synchronized void awaitCommits() throws InterruptedException {
    while (isCommitting) {
      wait();
    }
  }

  /** Throws a background commit's failure, once. */
  synchronized void checkCommits() throws StreamFlowException {
    StreamFlowException failure = unreported;
    unreported = null;
    if (failure != null) {
      throw failure;
    }
  }

  @Override
  public void close() {
    background.shutdownNow();
    link.close();
  }
}
