package com.streamflow.client.producer;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.internal.Address;
import com.streamflow.client.internal.Backoff;
import com.streamflow.client.internal.Connection;
import com.streamflow.client.internal.Reply;
import com.streamflow.client.internal.Request;
import com.streamflow.client.internal.Time;
import java.util.concurrent.locks.LockSupport;

/** The producer's I/O thread. It runs none of the caller's code. */
final class Sender {
  private static final long TICK_NANOS = 10_000_000;
  private static final long IDLE_NANOS = 60_000_000_000L;

  final Outbox outbox;
  private final Address address;
  private final Thread thread = new Thread(this::run, "streamflow-producer");
  private final Backoff backoff = new Backoff(Backoff.PAUSE_MAX);
  private volatile Connection connection;
  private long tickAtNanos;

  private Sender(Address address, ProducerConfig config, Connection connection) {
    this.address = address;
    this.connection = connection;
    outbox = new Outbox(config, this::wakeUp);
  }

  static Sender start(Address address, ProducerConfig config)
      throws StreamFlowException, InterruptedException {
    Sender sender = new Sender(address, config, Connection.open(address, Connection.SILENCE_MAX));
    sender.thread.setDaemon(true);
    sender.thread.start();
    return sender;
  }

  private void wakeUp() {
    Connection current = connection;
    if (current == null) {
      LockSupport.unpark(thread);
    } else {
      current.wakeUp();
    }
  }

  private void run() {
    Throwable crash = null;
    try {
      while (!outbox.isFinished()) {
        try {
          step();
        } catch (StreamFlowException failure) {
          disconnect();
          backoff.fail();
          outbox.handleDisconnect(failure);
        }
      }
    } catch (InterruptedException | RuntimeException | Error unexpected) {
      crash = unexpected;
    } finally {
      disconnect();
      outbox.handleExit(crash);
    }
  }

  private void step() throws StreamFlowException, InterruptedException {
    if (connection != null) {
      exchange();
    } else if (backoff.remainingNanos() == 0 && outbox.isBusy()) {
      // What is overdue should not also wait for a slow connect.
      outbox.handleTick();
      connection = Connection.open(address, Connection.SILENCE_MAX);
    } else {
      LockSupport.parkNanos(waitNanos());
      if (Thread.interrupted()) {
        throw new InterruptedException();
      }
    }
    tick();
  }

  private void exchange() throws StreamFlowException, InterruptedException {
    for (Request request; (request = outbox.pollRequest()) != null; ) {
      connection.send(request);
    }
    Reply reply = connection.receive(waitNanos());
    // Taking all the replies that are there lets the next request be a large one.
    for (; reply != null; reply = connection.receive(0)) {
      outbox.handleReply(reply);
      backoff.reset();
    }
  }

  private long waitNanos() {
    return outbox.needsTicks() || outbox.isFinished() ? tickAtNanos - Time.nowNanos() : IDLE_NANOS;
  }

  private void tick() throws StreamFlowException {
    if (Time.nowNanos() >= tickAtNanos) {
      tickAtNanos = Time.nowNanos() + TICK_NANOS;
      outbox.handleTick();
    }
  }

  private void disconnect() {
    Connection lost = connection;
    connection = null;
    if (lost != null) {
      lost.close();
    }
  }
}
