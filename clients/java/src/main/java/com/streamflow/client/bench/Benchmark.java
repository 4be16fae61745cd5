package com.streamflow.client.bench;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.streamflow.client.consumer.StreamFlowConsumer;
import com.streamflow.client.producer.ProducerRecord;
import com.streamflow.client.producer.StreamFlowProducer;
import com.streamflow.common.model.Message;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.FutureTask;

/** Measures one producer and one consumer against a running broker, in a new topic. */
@SuppressWarnings("try")
public final class Benchmark {
  private static final String VALUE = "x".repeat(100);
  private static final String INGESTED_VALUE = "x".repeat(200);

  /** What a broker gives a topic that it creates by itself. */
  private static final int PARTITIONS = 3;

  private static final int PINGS = 5_000;
  private static final long PATIENCE_SECONDS = 30;

  private final String topic = "java-bench-" + UUID.randomUUID();
  private final StreamFlowProducer producer;
  private final StreamFlowConsumer consumer;

  private Benchmark(StreamFlowProducer producer, StreamFlowConsumer consumer) {
    this.producer = producer;
    this.consumer = consumer;
  }

  /**
   * Takes the broker's host and port, the number of records and, to measure ingestion instead, its
   * HTTP URL.
   */
  public static void main(String[] args) throws Exception {
    if (args.length < 3
        || args.length > 4
        || !args[1].matches("\\d{1,5}")
        || !args[2].matches("[1-9]\\d{0,11}")) {
      System.err.println("usage: Benchmark HOST PORT RECORDS [INGESTION_URL]");
      System.exit(2);
    }
    int port = Integer.parseInt(args[1]);
    long count = Long.parseLong(args[2]);
    try (var producer = new StreamFlowProducer(args[0], port);
        var consumer = new StreamFlowConsumer(args[0], port, null)) {
      producer.connect();
      consumer.connect();
      Benchmark benchmark = new Benchmark(producer, consumer);
      if (args.length == 4) {
        benchmark.ingest(args[3], count);
        return;
      }
      System.out.println("topic " + benchmark.topic + ", records of " + VALUE.length() + " B");
      System.out.printf("producer: %,.0f records/s%n", count / benchmark.produce(count));
      System.out.printf("consumer: %,.0f records/s%n", count / benchmark.consume(count, VALUE));
      long[] nanos = benchmark.ping();
      System.out.printf(
          "send to waiting consumer: median %.3f ms, p99 %.3f ms%n",
          nanos[PINGS / 2] / 1e6, nanos[PINGS / 100 * 99] / 1e6);
    }
  }

  /** Seconds until the last future is complete. */
  private double produce(long count) throws Exception {
    long start = System.nanoTime();
    for (long sent = 0; sent < count; sent++) {
      producer.sendAsync(topic, null, VALUE);
    }
    producer.flush();
    return (System.nanoTime() - start) / 1e9;
  }

  private void ingest(String url, long count) throws Exception {
    System.out.println("topic " + topic + ", records of " + INGESTED_VALUE.length() + " B");
    double seconds = Ingestion.run(url, topic, INGESTED_VALUE.getBytes(UTF_8), count);
    System.out.printf("exactly-once ingestion: %,.0f records/s%n", count / seconds);
    System.out.printf("consumer: %,.0f records/s%n", count / consume(count, INGESTED_VALUE));
  }

  /** Seconds until the last value has been compared with what was sent. */
  private double consume(long count, String value) throws Exception {
    long start = System.nanoTime();
    for (int partition = 0; partition < PARTITIONS; partition++) {
      consumer.subscribe(topic, partition);
    }
    for (long received = 0; received < count; ) {
      for (Message message : next()) {
        if (!value.equals(message.getValue()) || ++received > count) {
          throw new IllegalStateException("the " + message + " was not sent");
        }
      }
    }
    return (System.nanoTime() - start) / 1e9;
  }

  private List<Message> next() throws Exception {
    List<Message> messages = consumer.poll(1_000, Duration.ofSeconds(PATIENCE_SECONDS));
    if (messages.isEmpty()) {
      throw new IllegalStateException("records are missing");
    }
    return messages;
  }

  /** The sorted times from a send to the return of the poll that waited for it. */
  private long[] ping() throws Exception {
    long[] nanos = new long[PINGS];
    FutureTask<Void> sending =
        new FutureTask<>(
            () -> {
              for (int ping = 0; ping < PINGS; ping++) {
                // Long enough for the consumer to be waiting again.
                Thread.sleep(1);
                byte[] value =
                    ByteBuffer.allocate(VALUE.length()).putLong(System.nanoTime()).array();
                producer.send(ProducerRecord.ofBytes(topic, null, value));
              }
              return null;
            });
    new Thread(sending).start();
    for (int ping = 0; ping < PINGS; ) {
      List<Message> messages = next();
      long now = System.nanoTime();
      for (Message message : messages) {
        nanos[ping++] = now - ByteBuffer.wrap(message.getValueBytes()).getLong();
      }
    }
    sending.get();
    Arrays.sort(nanos);
    return nanos;
  }
}
