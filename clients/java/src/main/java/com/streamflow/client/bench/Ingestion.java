package com.streamflow.client.bench;

import com.streamflow.ingest.IntegrationClient;

/** The benchmark's ingestion load. It stands apart so that the other loads run without gRPC. */
final class Ingestion {
  private Ingestion() {}

  /** Seconds from the first send to the last acknowledgement. */
  static double run(String url, String topic, byte[] value, long count) throws Exception {
    try (var client = IntegrationClient.builder(url).build();
        var producer =
            client.newExactlyOnceProducer(
                topic, client.newInvocationMetadata().setServiceName(topic))) {
      producer.waitReady().get();
      long start = System.nanoTime();
      for (long offset = 0; offset < count; offset++) {
        producer.send(offset, producer.newInvocation().setBody(value)).get();
      }
      producer.waitAcknowledged().get();
      return (System.nanoTime() - start) / 1e9;
    }
  }
}
