package com.streamflow.client.producer;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.StreamFlowException.Kind;
import com.streamflow.client.internal.Address;
import com.streamflow.client.producer.Batch.Delivery;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;

/**
 * Writes records to a broker. Any number of threads may share one producer.
 *
 * <p>Whatever gathers while requests are in flight forms the next request. Records keep their order
 * within a partition, and retries store none twice, also across a restart of the broker.
 *
 * <p>A method that is declared to throw {@code Exception} throws {@link StreamFlowException} or
 * {@link InterruptedException}.
 */
@SuppressWarnings("try") // close() can be interrupted.
public final class StreamFlowProducer implements AutoCloseable {
  private final Address address;
  private final ProducerConfig config;
  private volatile Outbox outbox;
  private boolean isClosed;

  /** Makes a producer with the default settings. It needs {@link #connect}. */
  public StreamFlowProducer(String host, int port) {
    this(host, port, ProducerConfig.DEFAULT);
  }

  /** Makes a producer with the given settings. It needs {@link #connect}. */
  public StreamFlowProducer(String host, int port, ProducerConfig config) {
    this.address = new Address(host, port);
    this.config = Objects.requireNonNull(config, "config");
  }

  /** Tries once to reach the broker. From then on, the producer reconnects by itself. */
  public synchronized void connect() throws Exception {
    if (isClosed) {
      throw new IllegalStateException("the producer is closed");
    }
    if (outbox == null) {
      outbox = Sender.start(address, config).outbox;
    }
  }

  /** Sends text, and waits until it is on the broker's disk. The key and the value may be null. */
  public RecordMetadata send(String topic, String key, String value) throws Exception {
    return send(ProducerRecord.of(topic, key, value));
  }

  /**
   * Sends a record, and waits until it is on the broker's disk. An interrupt ends only the wait.
   */
  public RecordMetadata send(ProducerRecord record) throws Exception {
    Delivery delivery = connected().add(record, false);
    delivery.batch.settled.await();
    if (delivery.batch.failure != null) {
      throw delivery.batch.failure;
    }
    return delivery.metadata();
  }

  /** Like {@link #sendAsync(ProducerRecord)}, for text. The key and the value may be null. */
  public CompletableFuture<RecordMetadata> sendAsync(String topic, String key, String value) {
    return sendAsync(ProducerRecord.of(topic, key, value));
  }

  /**
   * Buffers a record. Blocks, for up to {@link ProducerConfig#blockTimeout}, while the buffer is
   * full or a new topic is looked up.
   *
   * <p>Callbacks on the future never run on the I/O thread, and may block, send, flush or close.
   * Cancelling the future does not recall the record.
   *
   * @return a future that completes when the record is on the broker's disk, or fails with a {@link
   *     StreamFlowException}
   */
  public CompletableFuture<RecordMetadata> sendAsync(ProducerRecord record) {
    Outbox connected = connected();
    StreamFlowException failure;
    try {
      return connected.add(record, true);
    } catch (StreamFlowException refusal) {
      failure = refusal;
    } catch (InterruptedException interrupt) {
      Thread.currentThread().interrupt();
      failure = new StreamFlowException(Kind.STOPPED, "the record was not buffered", interrupt);
    }
    connected.report(failure);
    return CompletableFuture.failedFuture(failure);
  }

  /**
   * Waits for the outcome of every record so far and, unless it is called from one, for their
   * callbacks. Throws the first failure of a future since the last flush.
   */
  public void flush() throws Exception {
    connected().flush();
  }

  /** Refuses further records, flushes and disconnects. */
  @Override
  public void close() throws Exception {
    synchronized (this) {
      isClosed = true;
    }
    if (outbox != null) {
      outbox.close();
      outbox.flush();
    }
  }

  private Outbox connected() {
    Outbox connected = outbox;
    if (connected == null) {
      throw new IllegalStateException("call connect() first");
    }
    return connected;
  }
}
