package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"log"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	// A value starts with its serial and the time that it was due.
	labelBytes = 16
	// The rest is a part of this much noise.
	noiseBytes = 1 << 20
	// What a connection's consumers ask for together: 4 MiB of 1 KiB records, as in a fetch.
	pullRecords = 4096
)

// An entry is what is known of a record that was sent.
type entry struct {
	partition uint32
	// Its place in its stream, or 0 if it was acknowledged as an inner part of a batch.
	sequence uint32
}

// A topic has a subject for each partition, dealt out over its streams.
type topic struct {
	shape
	streams  []string
	subjects []string
	noise    []byte

	mutex sync.Mutex
	// By serial.
	ledger []entry
}

type message struct {
	jetstream.Msg
	serial int
	due    time.Duration
}

func connect() *nats.Conn {
	fail := func(_ *nats.Conn, _ *nats.Subscription, err error) { log.Fatal(err) }
	return must(nats.Connect(*address, nats.NoReconnect(), nats.ErrorHandler(fail)))
}

func connectAll(count int) (connections []jetstream.JetStream) {
	for range count {
		connections = append(connections, must(jetstream.New(connect(), jetstream.WithDefaultTimeout(stallMax))))
	}
	return connections
}

func newTopic(name string, load shape) *topic {
	t := &topic{shape: load, noise: make([]byte, noiseBytes+load.RecordBytes)}
	must(rand.Read(t.noise))
	admin := connectAll(1)[0]
	defer admin.Conn().Close()
	for index := range min(*streams, load.Partitions) {
		stream := fmt.Sprint(name, index)
		must(admin.CreateStream(context.Background(), jetstream.StreamConfig{
			Name:               stream,
			Subjects:           []string{stream + ".*"},
			Storage:            jetstream.FileStorage,
			AllowBatchPublish:  *publishing == "fast",
			AllowAtomicPublish: *publishing == "atomic",
		}))
		t.streams = append(t.streams, stream)
	}
	for partition := range load.Partitions {
		t.subjects = append(t.subjects, fmt.Sprint(t.streams[t.streamOf(partition)], ".", partition))
	}
	return t
}

func (t *topic) streamOf(partition int) int { return partition % len(t.streams) }

func (t *topic) filling(serial int) []byte {
	return t.noise[serial*1031%noiseBytes:][:t.RecordBytes-labelBytes]
}

func (t *topic) appendValue(buffer []byte, serial int, due time.Duration) []byte {
	buffer = binary.BigEndian.AppendUint64(buffer, uint64(serial))
	buffer = binary.BigEndian.AppendUint64(buffer, uint64(due))
	return append(buffer, t.filling(serial)...)
}

// consume follows a stream with an ordered consumer, which needs no acknowledgements. The
// connection has that many consumers in all.
func (t *topic) consume(connection jetstream.JetStream, consumers, stream int, from jetstream.DeliverPolicy, handle func(message)) jetstream.ConsumeContext {
	config := jetstream.OrderedConsumerConfig{DeliverPolicy: from}
	consumer := must(connection.OrderedConsumer(context.Background(), t.streams[stream], config))
	return must(consumer.Consume(func(msg jetstream.Msg) {
		value := msg.Data()
		if len(value) != t.RecordBytes {
			log.Fatalf("a record of %s has %d bytes", msg.Subject(), len(value))
		}
		handle(message{msg, int(binary.BigEndian.Uint64(value)), time.Duration(binary.BigEndian.Uint64(value[8:]))})
	}, jetstream.PullMaxMessages(max(pullRecords/consumers, 500))))
}

// readStored reads as many records as were sent to the first streams, and counts them. It closes
// the connections.
func (t *topic) readStored(connections []jetstream.JetStream, streams int, handle func(message)) (total int) {
	counts := make([]int, len(t.streams))
	for _, sent := range t.ledger {
		counts[t.streamOf(int(sent.partition))]++
	}
	var reading sync.WaitGroup
	for stream, left := range counts[:streams] {
		if left == 0 {
			continue
		}
		total += left
		reading.Go(func() {
			done := make(chan struct{})
			connection, consumers := connections[stream%len(connections)], max(streams/len(connections), 1)
			defer t.consume(connection, consumers, stream, jetstream.DeliverAllPolicy, func(record message) {
				handle(record)
				if left--; left == 0 {
					close(done)
				}
			}).Stop()
			await(done)
		})
	}
	reading.Wait()
	for _, connection := range connections {
		connection.Conn().Close()
	}
	return total
}

// verify fails unless each record is stored once, with its content, on its subject, and at the
// sequence that its acknowledgement named.
func (t *topic) verify() int {
	connections := connectAll(replayConsumers)
	stored := 0
	for _, name := range t.streams {
		stored += int(must(connections[0].Stream(context.Background(), name)).CachedInfo().State.Msgs)
	}
	if stored != len(t.ledger) {
		log.Fatalf("%d records were acknowledged, but %d are stored", len(t.ledger), stored)
	}
	seen := make([]bool, len(t.ledger))
	return t.readStored(connections, len(t.streams), func(record message) {
		if uint(record.serial) >= uint(len(seen)) || seen[record.serial] {
			log.Fatalf("record %d is stored twice, or was never sent", record.serial)
		}
		seen[record.serial] = true
		sent := t.ledger[record.serial]
		if record.Subject() != t.subjects[sent.partition] ||
			!bytes.Equal(record.Data()[labelBytes:], t.filling(record.serial)) ||
			sent.sequence != 0 && uint64(sent.sequence) != must(record.Metadata()).Sequence.Stream {
			log.Fatalf("record %d is not as it was acknowledged", record.serial)
		}
	})
}
