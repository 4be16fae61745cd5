// Command franz is franz-go behind the commands that clients.py describes.
package main

import (
	"context"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	. "interop/driver"
)

var ctx = context.Background()

func main() {
	Run(map[string]func(string, Settings){
		"produce": produce, "consume": consume, "share": share, "admin": admin,
	})
}

func connect(settings Settings, options ...kgo.Opt) *kgo.Client {
	fixed := map[string][]kgo.Opt{
		"acks=0":                  {kgo.RequiredAcks(kgo.NoAck()), kgo.DisableIdempotentWrite()},
		"acks=1":                  {kgo.RequiredAcks(kgo.LeaderAck()), kgo.DisableIdempotentWrite()},
		"compression.type=none":   {kgo.ProducerBatchCompression(kgo.NoCompression())},
		"compression.type=gzip":   {kgo.ProducerBatchCompression(kgo.GzipCompression())},
		"compression.type=snappy": {kgo.ProducerBatchCompression(kgo.SnappyCompression())},
		"compression.type=lz4":    {kgo.ProducerBatchCompression(kgo.Lz4Compression())},
		"compression.type=zstd":   {kgo.ProducerBatchCompression(kgo.ZstdCompression())},

		"partition.assignment.strategy=range": {kgo.Balancers(kgo.RangeBalancer())},
		"group.protocol=consumer":             {kgo.ServerSideBalancer()},
	}
	for name, value := range settings {
		options = append(options, fixed[name+"="+value]...)
		switch name {
		case "bootstrap.servers":
			options = append(options, kgo.SeedBrokers(value))
		case "group.instance.id":
			options = append(options, kgo.InstanceID(value))
		case "transactional.id":
			options = append(options, kgo.TransactionalID(value))
		}
	}
	return Must(kgo.NewClient(options...))
}

func produce(topic string, settings Settings) {
	client := connect(settings)
	defer client.Close()
	if settings["transactional.id"] != "" {
		Check(client.BeginTransaction())
	}
	for row := range Rows {
		record := &kgo.Record{Topic: topic, Key: Bytes(row.Key), Value: Bytes(row.Value)}
		for _, header := range row.Headers {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: header[0], Value: []byte(header[1])})
		}
		client.Produce(ctx, record, func(_ *kgo.Record, err error) { Check(err) })
	}
	Check(client.Flush(ctx))
}

func consume(topic string, settings Settings) {
	report := func(event string) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, client *kgo.Client, partitions map[string][]int32) {
			// A callback replaces the default one, which commits.
			if event == "revoked" {
				Check(client.CommitUncommittedOffsets(ctx))
			}
			Emit(event, append([]int32{}, partitions[topic]...))
		}
	}
	poll(connect(settings, kgo.ConsumeTopics(topic), kgo.ConsumerGroup(settings["group.id"]),
		kgo.OnPartitionsAssigned(report("assigned")), kgo.OnPartitionsRevoked(report("revoked"))))
}

func share(topic string, settings Settings) {
	poll(connect(settings, kgo.ConsumeTopics(topic), kgo.ShareGroup(settings["group.id"])))
}

func poll(client *kgo.Client) {
	defer client.Close()
	for running := UntilEndOfInput(); ; {
		fetches := client.PollFetches(running)
		if running.Err() != nil {
			return
		}
		Check(fetches.Err())
		for _, record := range fetches.Records() {
			row := Row{Partition: record.Partition, Offset: record.Offset, Key: Text(record.Key), Value: Text(record.Value)}
			for _, header := range record.Headers {
				row.Headers = append(row.Headers, [2]string{header.Key, string(header.Value)})
			}
			Emit("record", row)
		}
	}
}

func admin(topic string, settings Settings) {
	admin := kadm.NewClient(connect(settings))
	defer admin.Close()
	Must(admin.CreateTopic(ctx, 2, 1, map[string]*string{"retention.ms": kadm.StringPtr("3600000")}, topic))
	Check(Must(admin.UpdatePartitions(ctx, 4, topic)).Error())
	Emit("partitions", len(Must(admin.ListTopics(ctx, topic))[topic].Partitions))

	for _, config := range Must(admin.DescribeTopicConfigs(ctx, topic))[0].Configs {
		if config.Key == "retention.ms" {
			Emit("retention", config.Value)
		}
	}
	change := []kadm.AlterConfig{{Name: "retention.ms", Value: kadm.StringPtr("7200000")}}
	Check(Must(admin.AlterTopicConfigs(ctx, change, topic))[0].Err)

	Emit("groups", Must(admin.ListGroups(ctx)).Groups())
	Emit("state", Must(admin.DescribeGroups(ctx, "old"))["old"].State)
	Emit("committed", Must(admin.FetchOffsets(ctx, "old"))["old"][0].At)
	Must(admin.DeleteGroup(ctx, "old"))
	Must(admin.DeleteTopic(ctx, "old"))
}
