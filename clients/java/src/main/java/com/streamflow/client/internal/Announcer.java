package com.streamflow.client.internal;

import java.util.ArrayDeque;
import java.util.List;
import java.util.TreeSet;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;

/**
 * Completes futures in order on a thread of its own, so that callbacks never run on the I/O thread.
 * If a callback blocks, a new thread takes over the futures behind it.
 */
public final class Announcer {
  /** A future whose result is known. */
  public interface Announcement {
    void announce();
  }

  /** Ticks rather than time, so that a pause of the whole JVM does not look like a block. */
  private static final int STUCK_TICKS_MAX = 25;

  private static final int THREADS_MAX = 256;

  private record Job(
      long number,
      List<? extends Announcement> deliveries,
      long bytes,
      AtomicInteger taken,
      AtomicInteger finished) {}

  private final class Worker extends Thread {
    Worker() {
      super("streamflow-callbacks");
      setDaemon(true);
    }

    @Override
    public void run() {
      for (Job job; (job = nextJob()) != null; ) {
        int count = 0;
        for (int index;
            worker == this && (index = job.taken.getAndIncrement()) < job.deliveries.size();
            count++) {
          job.deliveries.get(index).announce();
          // A callback's interrupt is not meant for the next one.
          Thread.interrupted();
        }
        if (count > 0 && job.finished.addAndGet(count) == job.deliveries.size()) {
          finish(job);
        }
      }
    }
  }

  private final Runnable onRoom;
  private final ArrayDeque<Job> jobs = new ArrayDeque<>();
  private final TreeSet<Long> unfinished = new TreeSet<>();
  private volatile Worker worker;
  private volatile long backlogBytes;
  private long jobCount;
  private int threadCount;
  private boolean isStopped;
  private long lastProgress;
  private int stuckTicks;

  /** {@code onRoom} is called, with no lock held, when the backlog has shrunk. */
  public Announcer(Runnable onRoom) {
    this.onRoom = onRoom;
  }

  public static boolean isInCallback() {
    return Thread.currentThread() instanceof Worker;
  }

  public synchronized void add(List<? extends Announcement> deliveries, int bytesEach) {
    if (deliveries.isEmpty()) {
      return;
    }
    long bytes = (long) deliveries.size() * bytesEach;
    unfinished.add(++jobCount);
    jobs.add(new Job(jobCount, deliveries, bytes, new AtomicInteger(), new AtomicInteger()));
    backlogBytes += bytes;
    if (worker == null) {
      startWorker();
    }
    notifyAll();
  }

  private void startWorker() {
    threadCount++;
    worker = new Worker();
    worker.start();
  }

  /** The first job with a future that no thread has taken. */
  private Job waitingJob() {
    while (!jobs.isEmpty() && jobs.peek().taken.get() >= jobs.peek().deliveries.size()) {
      jobs.remove();
    }
    return jobs.peek();
  }

  /** Null when the calling worker is to end. */
  private synchronized Job nextJob() {
    while (worker == Thread.currentThread()) {
      Job job = waitingJob();
      if (job != null) {
        return job;
      }
      try {
        if (isStopped) {
          worker = null;
        } else {
          wait();
        }
      } catch (InterruptedException meantForACallback) {
        // Futures must be completed regardless.
      }
    }
    threadCount--;
    return null;
  }

  private void finish(Job job) {
    synchronized (this) {
      unfinished.remove(job.number);
      backlogBytes -= job.bytes;
      notifyAll();
    }
    onRoom.run();
  }

  /** The memory of the futures whose callbacks have not all run. */
  public long backlogBytes() {
    return backlogBytes;
  }

  public synchronized boolean needsTicks() {
    return waitingJob() != null;
  }

  public synchronized void handleTick() {
    Job job = waitingJob();
    long progress = job == null ? 0 : (job.number << 32) + job.taken.get();
    stuckTicks = job != null && progress == lastProgress ? stuckTicks + 1 : 0;
    lastProgress = progress;
    if (stuckTicks >= STUCK_TICKS_MAX && threadCount < THREADS_MAX) {
      stuckTicks = 0;
      startWorker();
    }
  }

  /** Waits until the callbacks of all futures so far have returned, or until the deadline. */
  public synchronized void awaitCallbacks(long deadlineNanos) throws InterruptedException {
    long last = jobCount;
    while (unfinished.floor(last) != null && Time.nowNanos() < deadlineNanos) {
      TimeUnit.NANOSECONDS.timedWait(this, deadlineNanos - Time.nowNanos());
    }
  }

  /** Lets the thread end once it has nothing to do. */
  public synchronized void stop() {
    isStopped = true;
    notifyAll();
  }
}
