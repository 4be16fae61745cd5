package com.streamflow.ingest;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.NANOSECONDS;

import com.streamflow.client.internal.Announcer;
import com.streamflow.client.internal.Backoff;
import com.streamflow.client.internal.Time;
import com.streamflow.ingest.Encoder.Encoded;
import com.streamflow.ingest.IngestException.Kind;
import com.streamflow.ingest.proto.IngestionResponse;
import io.grpc.CallOptions;
import io.grpc.ClientCall;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.Status;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Future;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * Carries an {@link Outbox} over one gRPC call after another. It runs on the connection's own I/O
 * thread, so all the records of one {@link #pump} reach the socket in one flush.
 */
final class IngestStream {
  private static final int TICK_MS = 100;

  /** Above the broker's usual window, so that the window sets the pace. */
  private static final int TRANSPORT_BUFFER_BYTES = 4 << 20;

  /** Not the I/O thread, since callbacks can outlast it. */
  private static final Executor CALLBACK_TICKER =
      CompletableFuture.delayedExecutor(10, MILLISECONDS, Runnable::run);

  private final ScheduledExecutorService loop;
  private final ManagedChannel channel;
  private final Metadata headers;
  private final byte[] start;
  private final Outbox outbox;
  private final Duration deliveryTimeout;
  private final Announcer announcer = new Announcer(() -> {});
  private final Backoff backoff = new Backoff(Backoff.PAUSE_MAX);
  private final AtomicBoolean isPumpDue = new AtomicBoolean();
  private final AtomicBoolean isCallbackTickDue = new AtomicBoolean();

  /** Null between calls. */
  private ClientCall<byte[], IngestionResponse> call;

  private Future<?> ticks;
  private boolean isPausing;
  private boolean isStopped;
  private long progressNanos;
  private Throwable lastFailure;

  IngestStream(
      ScheduledExecutorService loop,
      ManagedChannel channel,
      Metadata headers,
      byte[] start,
      Outbox outbox,
      Duration deliveryTimeout) {
    this.loop = loop;
    this.channel = channel;
    this.headers = headers;
    this.start = start;
    this.outbox = outbox;
    this.deliveryTimeout = deliveryTimeout;
  }

  /** For any thread. */
  void open() {
    loop.execute(
        () -> {
          noteProgress();
          ticks = loop.scheduleWithFixedDelay(this::tick, TICK_MS, TICK_MS, MILLISECONDS);
          connect();
        });
  }

  /** For any thread that has changed the outbox. */
  void wake() {
    if (!isPumpDue.get() && isPumpDue.compareAndSet(false, true)) {
      try {
        loop.execute(this::pump);
      } catch (RejectedExecutionException clientClosed) {
        // Closing has settled all that the outbox held.
      }
    }
  }

  /** For any thread but the I/O thread. Returns once the outbox has its failure. */
  void close() {
    var closed = new IngestException(Kind.CLOSED, "the producer was closed", null);
    CompletableFuture.runAsync(
            () -> stop(outbox.isIdle() ? closed : timedOut("closing could wait no longer")), loop)
        .join();
  }

  private void connect() {
    // gRPC's own pauses grow to minutes.
    channel.resetConnectBackoff();
    var options =
        CallOptions.DEFAULT.withExecutor(loop).withOnReadyThreshold(TRANSPORT_BUFFER_BYTES);
    call = channel.newCall(Wire.INGEST, options);
    Metadata copy = new Metadata();
    copy.merge(headers);
    call.start(new Listener(call), copy);
    call.request(Integer.MAX_VALUE);
    call.sendMessage(start);
  }

  private void pump() {
    isPumpDue.set(false);
    // An idle producer stays away, or it would fence a successor that started meanwhile.
    if (call == null && !isStopped && !isPausing && !outbox.isIdle()) {
      connect();
    }
    List<Encoded> records = outbox.pollOutgoing(call != null && call.isReady());
    // First, so that the caller can make more records while these are written.
    announce();
    for (Encoded record : records) {
      call.sendMessage(record.request());
    }
  }

  private void announce() {
    List<Outcome<?>> futures = outbox.pollSettled();
    futures.removeIf(Outcome::isDone);
    if (!futures.isEmpty()) {
      announcer.add(futures, 0);
      watchCallbacks();
    }
  }

  private void watchCallbacks() {
    if (announcer.needsTicks() && isCallbackTickDue.compareAndSet(false, true)) {
      CALLBACK_TICKER.execute(
          () -> {
            announcer.handleTick();
            isCallbackTickDue.set(false);
            watchCallbacks();
          });
    }
  }

  private void tick() {
    if (outbox.isIdle()) {
      noteProgress();
    } else if (Time.nowNanos() - progressNanos > Time.nanos(deliveryTimeout) + TICK_MS * 1e6) {
      stop(timedOut("the broker took nothing for " + deliveryTimeout.toMillis() + " ms"));
    }
  }

  private void noteProgress() {
    progressNanos = Time.nowNanos();
    lastFailure = null;
    backoff.reset();
  }

  private IngestException timedOut(String message) {
    return new IngestException(Kind.TIMED_OUT, message, lastFailure);
  }

  private void hangUp() {
    var ended = call;
    call = null;
    if (ended != null) {
      ended.cancel("the producer has left this stream", null);
    }
  }

  private void retry(Throwable failure) {
    hangUp();
    outbox.handleDisconnect();
    lastFailure = failure;
    backoff.fail();
    isPausing = true;
    Runnable resume =
        () -> {
          isPausing = false;
          pump();
        };
    loop.schedule(resume, backoff.remainingNanos(), NANOSECONDS);
    announce();
  }

  private void stop(IngestException failure) {
    if (isStopped) {
      return;
    }
    isStopped = true;
    ticks.cancel(false);
    hangUp();
    channel.shutdownNow();
    outbox.handleFailure(failure);
    announce();
    announcer.stop();
  }

  /** Ignores whatever comes after its call has been left. */
  private final class Listener extends ClientCall.Listener<IngestionResponse> {
    private final ClientCall<?, ?> own;

    Listener(ClientCall<?, ?> own) {
      this.own = own;
    }

    @Override
    public void onReady() {
      wake();
    }

    @Override
    public void onMessage(IngestionResponse response) {
      if (call != own) {
        return;
      }
      if (response.hasLastCommitted() && outbox.handleAcknowledged(response.getLastCommitted())) {
        noteProgress();
      }
      if (!response.hasError()) {
        outbox.handleCredit(Integer.toUnsignedLong(response.getWindowUpdate().getIncrementBytes()));
        wake();
        return;
      }
      IngestException error = Wire.exception(response.getError());
      if (Wire.isRetriable(error)) {
        retry(error);
      } else {
        stop(error);
      }
    }

    @Override
    public void onClose(Status status, Metadata trailers) {
      if (call != own) {
        return;
      }
      if (Wire.isRetriable(status)) {
        retry(status.asException());
      } else {
        stop(new IngestException(Kind.REJECTED, "the call was rejected", status.asException()));
      }
    }
  }
}
