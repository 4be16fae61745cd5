// Command sarama is sarama behind the commands that clients.py describes.
package main

import (
	"maps"
	"slices"

	"github.com/IBM/sarama"

	. "interop/driver"
)

func main() {
	Run(map[string]func(string, Settings){"produce": produce, "consume": consume, "admin": admin})
}

func configure(settings Settings) ([]string, *sarama.Config) {
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Producer.Return.Successes = true
	for name, value := range settings {
		switch name {
		case "acks":
			acks := map[string]sarama.RequiredAcks{"0": sarama.NoResponse, "1": sarama.WaitForLocal, "all": sarama.WaitForAll}
			config.Producer.RequiredAcks = acks[value]
		case "compression.type":
			Check(config.Producer.Compression.UnmarshalText([]byte(value)))
		case "partition.assignment.strategy":
			if value == "cooperative-sticky" {
				config.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{sarama.NewBalanceStrategyCooperativeSticky()}
			}
		case "group.instance.id":
			config.Consumer.Group.InstanceId = value
		}
	}
	return []string{settings["bootstrap.servers"]}, config
}

func encoder(text *string) sarama.Encoder {
	if text == nil {
		return nil
	}
	return sarama.StringEncoder(*text)
}

func produce(topic string, settings Settings) {
	producer := Must(sarama.NewSyncProducer(configure(settings)))
	var messages []*sarama.ProducerMessage
	for row := range Rows {
		message := &sarama.ProducerMessage{Topic: topic, Key: encoder(row.Key), Value: encoder(row.Value)}
		for _, header := range row.Headers {
			message.Headers = append(message.Headers, sarama.RecordHeader{Key: []byte(header[0]), Value: []byte(header[1])})
		}
		messages = append(messages, message)
	}
	Check(producer.SendMessages(messages))
	Check(producer.Close())
}

type handler struct{}

func (handler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (handler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (handler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	Emit("assigned", []int32{claim.Partition()})
	defer Emit("revoked", []int32{claim.Partition()})
	for message := range claim.Messages() {
		row := Row{Partition: message.Partition, Offset: message.Offset, Key: Text(message.Key), Value: Text(message.Value)}
		for _, header := range message.Headers {
			row.Headers = append(row.Headers, [2]string{string(header.Key), string(header.Value)})
		}
		session.MarkMessage(message, "")
		Emit("record", row)
	}
	return nil
}

func consume(topic string, settings Settings) {
	brokers, config := configure(settings)
	group := Must(sarama.NewConsumerGroup(brokers, settings["group.id"], config))
	for running := UntilEndOfInput(); running.Err() == nil; {
		Check(group.Consume(running, []string{topic}, handler{}))
	}
	Check(group.Close())
}

func admin(topic string, settings Settings) {
	admin := Must(sarama.NewClusterAdmin(configure(settings)))
	hour, twoHours := "3600000", "7200000"
	detail := sarama.TopicDetail{NumPartitions: 2, ReplicationFactor: 1, ConfigEntries: map[string]*string{"retention.ms": &hour}}
	Check(admin.CreateTopic(topic, &detail, false))
	Check(admin.CreatePartitions(topic, 4, nil, false))
	described := Must(admin.ListTopics())[topic]
	Emit("partitions", described.NumPartitions)

	Emit("retention", described.ConfigEntries["retention.ms"])
	change := map[string]sarama.IncrementalAlterConfigsEntry{"retention.ms": {Value: &twoHours}}
	Check(admin.IncrementalAlterConfig(sarama.TopicResource, topic, change, false))

	Emit("groups", slices.Collect(maps.Keys(Must(admin.ListConsumerGroups()))))
	Emit("state", Must(admin.DescribeConsumerGroups([]string{"old"}))[0].State)
	Emit("committed", Must(admin.ListConsumerGroupOffsets("old", nil)).GetBlock("old", 0).Offset)
	Check(admin.DeleteConsumerGroup("old"))
	Check(admin.DeleteTopic("old"))
	Check(admin.Close())
}
