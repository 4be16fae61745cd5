// kafkajs behind the commands that clients.py describes.

import { text } from "node:stream/consumers";
import kafkajs from "kafkajs";

const [command, topic, settingsJson] = process.argv.slice(2);
const settings = JSON.parse(settingsJson);
const kafka = new kafkajs.Kafka({
  brokers: [settings["bootstrap.servers"]],
  // The default logger writes to standard output.
  logCreator: () => (entry) => console.error(entry.log),
});

/** @type {(name: string, value: unknown) => void} */
const emit = (name, value) => console.log(JSON.stringify({ [name]: value }));

async function produce() {
  const producer = kafka.producer();
  await producer.connect();
  const lines = (await text(process.stdin)).trimEnd().split("\n");
  const messages = lines.map((line) => {
    const row = JSON.parse(line);
    return { ...row, headers: Object.fromEntries(row.headers) };
  });
  const { GZIP, None } = kafkajs.CompressionTypes;
  await producer.send({
    topic,
    messages,
    acks: { 0: 0, 1: 1, all: -1 }[settings.acks],
    compression: { gzip: GZIP, none: None }[settings["compression.type"]],
  });
  await producer.disconnect();
}

async function consume() {
  const consumer = kafka.consumer({ groupId: settings["group.id"] });
  let held = [];
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
    emit("revoked", held);
    held = payload.memberAssignment[topic] ?? [];
    emit("assigned", held);
  });
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message }) =>
      emit("record", {
        partition,
        offset: Number(message.offset),
        key: message.key?.toString() ?? null,
        value: message.value?.toString() ?? null,
        headers: Object.entries(message.headers).map(([name, value]) => [name, `${value}`]),
      }),
  });
  await text(process.stdin);
  await consumer.disconnect();
}

async function admin() {
  const admin = kafka.admin();
  await admin.connect();
  const retention = (value) => [{ name: "retention.ms", value }];
  await admin.createTopics({
    topics: [{ topic, numPartitions: 2, configEntries: retention("3600000") }],
  });
  await admin.createPartitions({ topicPartitions: [{ topic, count: 4 }] });
  const { topics } = await admin.fetchTopicMetadata({ topics: [topic] });
  emit("partitions", topics[0].partitions.length);

  const resource = { type: kafkajs.ConfigResourceTypes.TOPIC, name: topic };
  const { resources } = await admin.describeConfigs({
    resources: [{ ...resource, configNames: ["retention.ms"] }],
  });
  emit("retention", resources[0].configEntries[0].configValue);
  await admin.alterConfigs({ resources: [{ ...resource, configEntries: retention("7200000") }] });

  const ids = (await admin.listGroups()).groups.map((group) => group.groupId);
  emit("groups", ids);
  emit("state", (await admin.describeGroups(["old"])).groups[0].state);
  const [{ partitions }] = await admin.fetchOffsets({ groupId: "old" });
  emit("committed", Number(partitions[0].offset));
  await admin.deleteGroups(["old"]);
  await admin.deleteTopics({ topics: ["old"] });
  await admin.disconnect();
}

await { produce, consume, admin }[command]();
