package com.streamflow.client.consumer;

import com.streamflow.client.ErrorCode;
import com.streamflow.client.StreamFlowException;
import com.streamflow.client.consumer.Session.Standing;
import com.streamflow.client.internal.Reply;
import com.streamflow.client.internal.Request;
import com.streamflow.common.model.TopicPartition;
import java.time.Duration;
import java.util.Collections;
import java.util.List;
import java.util.Set;
import java.util.SortedMap;
import java.util.TreeMap;

/** Joins a group when its session calls for that, and brings the assignment into line. */
final class Membership {
  private record Joined(int generation, SortedMap<TopicPartition, Long> committed) {}

  private interface Step {
    void run() throws Exception;
  }

  final Session session;
  private final List<String> topics;
  private final RebalanceListener listener;
  private final ConsumerConfig config;
  private final Control control;
  private final Assignment assignment;
  private boolean isJoining;
  private boolean hasLeft;

  Membership(
      Session session,
      List<String> topics,
      RebalanceListener listener,
      ConsumerConfig config,
      Control control,
      Assignment assignment) {
    this.session = session;
    this.topics = topics;
    this.listener = listener;
    this.config = config;
    this.control = control;
    this.assignment = assignment;
  }

  /** Joins if that is due. Returns whether records may be handed out now. */
  boolean maintain() throws Exception {
    if (isJoining) {
      throw new IllegalStateException("a rebalance listener cannot poll");
    }
    Standing standing = session.standing();
    if (standing == Standing.OUTSIDE || standing == Standing.REJOIN) {
      isJoining = true;
      try {
        runBoth(() -> letGo(standing), this::join);
      } finally {
        isJoining = false;
      }
    }
    return !hasLeft && session.standing() == Standing.MEMBER;
  }

  /** Runs the second even if the first fails, so that a listener cannot hold up its group. */
  private static void runBoth(Step first, Step second) throws Exception {
    try {
      first.run();
    } catch (InterruptedException interrupt) {
      throw interrupt;
    } catch (Exception failure) {
      try {
        second.run();
      } catch (InterruptedException interrupt) {
        Thread.currentThread().interrupt();
      } catch (Exception also) {
        if (also != failure) {
          failure.addSuppressed(also);
        }
      }
      throw failure;
    }
    second.run();
  }

  private void letGo(Standing standing) throws Exception {
    Set<TopicPartition> held = assignment.partitions();
    if (held.isEmpty()) {
      return;
    }
    if (standing == Standing.REJOIN) {
      listener.beforeRejoin(held);
    } else {
      assignment.retain(Set.of());
      listener.onLost(held);
    }
  }

  private void join() throws Exception {
    if (hasLeft) {
      return;
    }
    // A commit that came after the join would name a generation that is over.
    control.awaitCommits();
    Request request = session.request(Request.JOIN_GROUP);
    request.int32((int) config.sessionTimeout().toMillis()).int32(topics.size());
    topics.forEach(request::string);
    Joined joined = control.link.call(request, config.retryTimeout(), Membership::parse);
    session.handleJoined(joined.generation, control.link.sentAtNanos());
    assignment.retain(joined.committed.keySet());
    try {
      control.resume(assignment, joined.committed);
    } catch (StreamFlowException | InterruptedException failure) {
      session.requestRejoin();
      throw failure;
    }
    listener.onAssigned(assignment.partitions());
  }

  private static Joined parse(Reply reply) throws StreamFlowException {
    Joined joined = new Joined(reply.check().int32(), new TreeMap<>());
    for (int topicCount = reply.int32(); topicCount > 0; topicCount--) {
      String topic = reply.string();
      for (int count = reply.int32(); count > 0; count--) {
        joined.committed.put(new TopicPartition(topic, reply.int32()), reply.int64());
      }
    }
    return joined;
  }

  void leave() throws StreamFlowException, InterruptedException {
    hasLeft = true;
    // After a session timeout, the group puts the member out anyway.
    Duration patience = Collections.min(List.of(config.retryTimeout(), config.sessionTimeout()));
    try {
      control.link.call(session.request(Request.LEAVE_GROUP), patience, Reply::check);
    } catch (StreamFlowException failure) {
      if (failure.code() != ErrorCode.UNKNOWN_MEMBER) {
        throw failure;
      }
    }
  }
}
