package com.streamflow.client;

import static com.streamflow.client.Broker.await;
import static com.streamflow.client.Broker.read;
import static org.junit.jupiter.api.Assertions.*;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.junit.jupiter.api.extension.RegisterExtension;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Records that Kafka's own client has compressed. */
@SuppressWarnings("try")
class CompressionTest {
  private static final int COUNT = 2_000;

  @RegisterExtension final Broker broker = new Broker();

  private static String value(int index) {
    return (index + ",").repeat(100);
  }

  /** Writes each key twice in a row, with the timestamp 7. */
  private List<Future<RecordMetadata>> write(String codec) {
    Map<String, Object> config =
        Map.of(
            "bootstrap.servers",
            "127.0.0.1:" + broker.port,
            "compression.type",
            codec,
            "batch.size",
            500_000);
    List<Future<RecordMetadata>> sent = new ArrayList<>();
    var text = new StringSerializer();
    try (var producer = new KafkaProducer<>(config, text, text)) {
      for (int index = 0; index < COUNT; index++) {
        sent.add(producer.send(new ProducerRecord<>("t", 0, 7L, "k" + index / 2, value(index))));
      }
    }
    return sent;
  }

  @ParameterizedTest
  @ValueSource(strings = {"none", "gzip", "snappy", "lz4", "zstd"})
  void areReadWithTheTimeOfTheirAppending(String codec) throws Exception {
    broker.topic("create t -p 1 --config message.timestamp.type=LogAppendTime");
    long startMs = System.currentTimeMillis();
    var sent = write(codec);
    try (var consumer = broker.consumer("g")) {
      consumer.subscribe("t", 0);
      var messages = read(consumer, COUNT);
      for (int index = 0; index < COUNT; index++) {
        assertEquals(value(index), messages.get(index).getValue());
        assertEquals(sent.get(index).get().timestamp(), messages.get(index).getTimestamp());
        assertTrue(messages.get(index).getTimestamp() >= startMs);
      }
    }
  }

  @ParameterizedTest
  @ValueSource(strings = {"gzip", "snappy", "lz4", "zstd"})
  void areReadByKafkasClientAfterCompaction(String codec) throws Exception {
    broker.topic("create t -p 1");
    write(codec);
    broker.topic("alter t --config cleanup.policy=compact");
    Map<String, Object> config = Map.of("bootstrap.servers", "127.0.0.1:" + broker.port);
    var text = new StringDeserializer();
    var partition = new TopicPartition("t", 0);
    List<String> values = new ArrayList<>();
    try (var consumer = new KafkaConsumer<>(config, text, text)) {
      consumer.assign(List.of(partition));
      await(
          "half of the records go",
          () -> {
            values.clear();
            consumer.seek(partition, 0);
            while (consumer.position(partition) < COUNT) {
              consumer.poll(Duration.ofMillis(100)).forEach(record -> values.add(record.value()));
            }
            return values.size() == COUNT / 2;
          });
    }
    for (int index = 0; index < COUNT / 2; index++) {
      assertEquals(value(2 * index + 1), values.get(index));
    }
  }
}
