package com.streamflow.client;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.*;

import com.streamflow.client.consumer.ConsumerConfig;
import com.streamflow.client.consumer.StreamFlowConsumer;
import com.streamflow.client.producer.ProducerConfig;
import com.streamflow.client.producer.StreamFlowProducer;
import com.streamflow.common.model.Message;
import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.regex.Pattern;
import org.junit.jupiter.api.extension.AfterEachCallback;
import org.junit.jupiter.api.extension.BeforeEachCallback;
import org.junit.jupiter.api.extension.ExtensionContext;

/** A real broker for each test. STREAMFLOW_BINARY names it; scripts/interop sets that. */
final class Broker implements BeforeEachCallback, AfterEachCallback {
  static final String HOST = "127.0.0.1";

  int port;
  private String http = HOST + ":0";
  private Path dataDir;
  private Process process;

  @Override
  public void beforeEach(ExtensionContext context) throws IOException {
    // Not the system's temporary directory, which is often a tmpfs.
    dataDir = Files.createTempDirectory(Path.of("target"), "broker");
    start();
  }

  @Override
  public void afterEach(ExtensionContext context) throws Exception {
    if (process != null) {
      kill();
    }
    try (var files = Files.walk(dataDir)) {
      files.sorted(Comparator.reverseOrder()).map(Path::toFile).forEach(File::delete);
    }
  }

  private static ProcessBuilder command(String line) {
    String binary = System.getenv("STREAMFLOW_BINARY");
    assertNotNull(
        binary, "set STREAMFLOW_BINARY to the broker's path, or run scripts/interop java");
    List<String> words = new ArrayList<>(List.of(line.split(" ")));
    words.add(0, binary);
    ProcessBuilder builder = new ProcessBuilder(words);
    builder.environment().keySet().removeIf(name -> name.startsWith("STREAMFLOW_"));
    return builder.redirectError(ProcessBuilder.Redirect.appendTo(new File("target/broker.log")));
  }

  /** Uses the same ports each time after the first. */
  void start() throws IOException {
    process =
        command(
                "serve --cores 1 --data-dir %s --listen %s:%s --http %s --stef %s:0"
                    .formatted(dataDir, HOST, port, http, HOST))
            .start();
    String line = String.valueOf(process.inputReader().readLine());
    var ready = Pattern.compile("listening on \\S+:(\\d+), http on (\\S+),").matcher(line);
    assertTrue(ready.find(), "the broker did not start, see target/broker.log: " + line);
    port = Integer.parseInt(ready.group(1));
    http = ready.group(2);
  }

  String url() {
    return "http://" + http;
  }

  /** SIGKILL. */
  void kill() throws InterruptedException {
    process.destroyForcibly().waitFor();
  }

  void topic(String arguments) throws Exception {
    assertEquals(0, command("topic " + arguments + " --http " + http).start().waitFor());
  }

  /** Writes key:value lines with the command line's client. */
  void produceLines(String topic, String lines) throws Exception {
    Process cli =
        command("produce %s --key-separator : --broker %s:%s".formatted(topic, HOST, port)).start();
    try (var input = cli.getOutputStream()) {
      input.write(lines.getBytes(UTF_8));
    }
    assertEquals(0, cli.waitFor());
  }

  StreamFlowProducer producer() throws Exception {
    return producer(port, ProducerConfig.DEFAULT);
  }

  static StreamFlowProducer producer(int port, ProducerConfig config) throws Exception {
    var producer = new StreamFlowProducer(HOST, port, config);
    producer.connect();
    return producer;
  }

  StreamFlowConsumer consumer(String group) throws Exception {
    return consumer(port, group, ConsumerConfig.DEFAULT);
  }

  static StreamFlowConsumer consumer(int port, String group, ConsumerConfig config)
      throws Exception {
    var consumer = new StreamFlowConsumer(HOST, port, group, config);
    consumer.connect();
    return consumer;
  }

  /** Makes a topic of one partition whose values are their offsets. */
  @SuppressWarnings("try")
  void fill(String topic, int count) throws Exception {
    topic("create " + topic + " --partitions 1");
    try (var producer = producer()) {
      for (int index = 0; index < count; index++) {
        producer.sendAsync(topic, null, "" + index);
      }
    }
  }

  static List<Message> read(StreamFlowConsumer consumer, int count) throws Exception {
    List<Message> messages = new ArrayList<>();
    while (messages.size() < count) {
      List<Message> polled = consumer.poll(count - messages.size(), Duration.ofSeconds(30));
      assertFalse(polled.isEmpty(), "only " + messages.size() + " of " + count + " records came");
      messages.addAll(polled);
    }
    return messages;
  }

  static void await(String what, Callable<Boolean> condition) throws Exception {
    long start = System.nanoTime();
    while (!condition.call()) {
      assertTrue(System.nanoTime() - start < 60e9, "timed out waiting until " + what);
      Thread.sleep(5);
    }
  }
}
