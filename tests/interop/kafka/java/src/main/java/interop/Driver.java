package interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.ForkJoinPool;
import java.util.concurrent.ForkJoinTask;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.GroupListing;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;

/** Kafka's Java clients behind the commands that clients.py describes. */
public final class Driver {
  private record Row(int partition, long offset, String key, String value, String[][] headers) {}

  private static final Gson JSON = new GsonBuilder().serializeNulls().create();
  private static final PrintStream OUT = new PrintStream(System.out, true, UTF_8);
  private static final BufferedReader IN =
      new BufferedReader(new InputStreamReader(System.in, UTF_8));
  private static final StringDeserializer TEXT = new StringDeserializer();
  private static final Duration POLL = Duration.ofMillis(100);

  private Driver() {}

  public static void main(String[] args) throws Exception {
    Properties settings = JSON.fromJson(args[2], Properties.class);
    switch (args[0]) {
      case "produce" -> produce(args[1], settings);
      case "consume" -> consume(args[1], settings);
      case "share" -> share(args[1], settings);
      case "admin" -> admin(args[1], settings);
      case "count-words" -> countWords(args[1], settings);
      default -> throw new IllegalArgumentException(args[0]);
    }
  }

  private static void emit(String name, Object value) {
    OUT.println(JSON.toJson(Map.of(name, value)));
  }

  private static ForkJoinTask<Long> endOfInput() {
    return ForkJoinPool.commonPool().submit(() -> IN.lines().count());
  }

  private static void produce(String topic, Properties settings) throws Exception {
    var text = new StringSerializer();
    try (var producer = new KafkaProducer<>(settings, text, text)) {
      if (settings.containsKey("transactional.id")) {
        producer.initTransactions();
      }
      List<Future<RecordMetadata>> sent = new ArrayList<>();
      for (String line; (line = IN.readLine()) != null; ) {
        Row row = JSON.fromJson(line, Row.class);
        var record = new ProducerRecord<>(topic, row.key, row.value);
        for (String[] header : row.headers) {
          record.headers().add(header[0], header[1].getBytes(UTF_8));
        }
        sent.add(producer.send(record));
      }
      for (var outcome : sent) {
        outcome.get();
      }
    }
  }

  private static void consume(String topic, Properties settings) {
    settings.put("auto.offset.reset", "earliest");
    try (var consumer = new KafkaConsumer<>(settings, TEXT, TEXT)) {
      consumer.subscribe(List.of(topic), new Listener());
      for (var end = endOfInput(); !end.isDone(); ) {
        consumer.poll(POLL).forEach(Driver::emitRecord);
      }
    }
  }

  private static void share(String topic, Properties settings) {
    try (var consumer = new KafkaShareConsumer<>(settings, TEXT, TEXT)) {
      consumer.subscribe(List.of(topic));
      for (var end = endOfInput(); !end.isDone(); ) {
        consumer.poll(POLL).forEach(Driver::emitRecord);
      }
    }
  }

  private static void emitRecord(ConsumerRecord<String, String> record) {
    String[][] headers =
        Arrays.stream(record.headers().toArray())
            .map(header -> new String[] {header.key(), new String(header.value(), UTF_8)})
            .toArray(String[][]::new);
    emit(
        "record",
        new Row(record.partition(), record.offset(), record.key(), record.value(), headers));
  }

  private static final class Listener implements ConsumerRebalanceListener {
    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
      emit("assigned", partitions.stream().map(TopicPartition::partition).toList());
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
      emit("revoked", partitions.stream().map(TopicPartition::partition).toList());
    }
  }

  private static void admin(String topic, Properties settings) throws Exception {
    try (Admin admin = Admin.create(settings)) {
      var created = new NewTopic(topic, 2, (short) 1).configs(Map.of("retention.ms", "3600000"));
      admin.createTopics(List.of(created)).all().get();
      admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(4))).all().get();
      var described = admin.describeTopics(List.of(topic)).allTopicNames().get();
      emit("partitions", described.get(topic).partitions().size());

      var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
      var config = admin.describeConfigs(List.of(resource)).all().get().get(resource);
      emit("retention", config.get("retention.ms").value());
      var change =
          new AlterConfigOp(new ConfigEntry("retention.ms", "7200000"), AlterConfigOp.OpType.SET);
      admin.incrementalAlterConfigs(Map.of(resource, List.of(change))).all().get();

      emit("groups", admin.listGroups().all().get().stream().map(GroupListing::groupId).toList());
      var old = List.of("old");
      emit("state", admin.describeConsumerGroups(old).all().get().get("old").groupState());
      var offsets = admin.listConsumerGroupOffsets("old").partitionsToOffsetAndMetadata().get();
      emit("committed", offsets.get(new TopicPartition("old", 0)).offset());
      admin.deleteConsumerGroups(old).all().get();
      admin.deleteTopics(old).all().get();
    }
  }

  /** Writes the running count of each word to the topic "counts". */
  private static void countWords(String topic, Properties settings) {
    settings.put("default.key.serde", Serdes.StringSerde.class);
    settings.put("default.value.serde", Serdes.StringSerde.class);
    var builder = new StreamsBuilder();
    builder.<String, String>stream(topic)
        .flatMapValues(line -> List.of(line.split(" ")))
        .groupBy((key, word) -> word)
        .count()
        .toStream()
        .mapValues(count -> count.toString())
        .to("counts");
    try (var streams = new KafkaStreams(builder.build(), settings)) {
      streams.start();
      endOfInput().join();
      streams.close(
          CloseOptions.groupMembershipOperation(CloseOptions.GroupMembershipOperation.LEAVE_GROUP));
    }
  }
}
