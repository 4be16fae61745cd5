package com.streamflow.ingest;

import com.streamflow.client.internal.Announcer.Announcement;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;

/**
 * A future whose result is settled under a lock, and announced later by the callback thread. A
 * caller that waits for a settled one announces it itself, and so saves the switch of threads.
 */
final class Outcome<T> extends CompletableFuture<T> implements Announcement {
  private T value;
  private IngestException failure;
  private volatile boolean isSettled;

  Outcome<T> succeed(T value) {
    this.value = value;
    isSettled = true;
    return this;
  }

  Outcome<T> fail(IngestException failure) {
    this.failure = failure;
    isSettled = true;
    return this;
  }

  @Override
  public void announce() {
    if (!isSettled) {
      return;
    }
    if (failure == null) {
      complete(value);
    } else {
      completeExceptionally(failure);
    }
  }

  @Override
  public T get() throws InterruptedException, ExecutionException {
    announce();
    return super.get();
  }

  @Override
  public T get(long timeout, TimeUnit unit)
      throws InterruptedException, ExecutionException, TimeoutException {
    announce();
    return super.get(timeout, unit);
  }

  @Override
  public T join() {
    announce();
    return super.join();
  }
}
