package main

import (
	"bytes"
	"cmp"
	"log"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

type record struct {
	serial, partition int
	due               time.Duration
}

// A producer is a connection with one request's records in flight.
type producer struct {
	*writer
	connection *nats.Conn
	inbox      string
	// Of its next batch without a key.
	partition int
	request   []record
	awaited   atomic.Int64
	value     []byte
}

// A publisher addresses the record at index in a batch for one stream, and says whether the server
// will acknowledge it. The token after the inbox is the serial of the record that a reply is about.
type publisher func(msg *nats.Msg, inbox string, batch []record, index int) bool

var publishers = map[string]publisher{"async": publishAsync, "fast": publishFast, "atomic": publishAtomic}

// Every record is acknowledged. On the wire this is the client's PublishAsync.
func publishAsync(msg *nats.Msg, inbox string, batch []record, index int) bool {
	msg.Reply = inbox + strconv.Itoa(batch[index].serial)
	return true
}

// Fast ingest stores records as they come, and acknowledges the last.
func publishFast(msg *nats.Msg, inbox string, batch []record, index int) bool {
	isLast, operation := index == len(batch)-1, ".1"
	if isLast {
		operation = ".2"
	} else if index == 0 {
		operation = ".0"
	}
	msg.Reply = inbox + strconv.Itoa(batch[len(batch)-1].serial) + ".500.fail." + strconv.Itoa(index+1) + operation + ".$FI"
	return isLast
}

// An atomic batch is staged, and then stored with one sync for all of its records.
func publishAtomic(msg *nats.Msg, inbox string, batch []record, index int) bool {
	id, isLast := strconv.Itoa(batch[len(batch)-1].serial), index == len(batch)-1
	msg.Header = nats.Header{"Nats-Batch-Id": {id}, "Nats-Batch-Sequence": {strconv.Itoa(index + 1)}}
	if isLast {
		msg.Reply, msg.Header["Nats-Batch-Commit"] = inbox+id, []string{"1"}
	}
	return isLast
}

func newProducer(w *writer, index int) *producer {
	p := &producer{writer: w, connection: connect(), inbox: "r" + w.streams[0] + strconv.Itoa(len(w.ledger)) + "-" + strconv.Itoa(index) + "."}
	p.partition = index % w.Partitions
	must(p.connection.Subscribe(p.inbox+">", p.handleReply))
	check(p.connection.Flush())
	return p
}

// pickPartition follows the key, or else takes the producer's share of the partitions in turn.
func (p *producer) pickPartition(serial int) int {
	if p.Keyed {
		mixed := uint64(serial) * 0x9E3779B97F4A7C15
		return int((mixed ^ mixed>>29) * 0xBF58476D1CE4E5B9 >> 32 % uint64(p.Partitions))
	}
	partition := p.partition
	if p.partition += p.Producers; p.partition >= p.Partitions {
		p.partition %= p.Producers
	}
	return partition
}

// send publishes the request's records, as one batch for each stream.
func (p *producer) send() {
	streamOf := func(r record) int { return p.streamOf(r.partition) }
	if p.Keyed {
		slices.SortStableFunc(p.request, func(a, b record) int { return cmp.Compare(streamOf(a), streamOf(b)) })
	}
	// The extra one keeps the request open until all of it has been sent.
	p.awaited.Store(1)
	for rest := p.request; len(rest) > 0; {
		count := 1
		for count < len(rest) && streamOf(rest[count]) == streamOf(rest[0]) {
			count++
		}
		p.publish(rest[:count])
		rest = rest[count:]
	}
	p.settle()
}

func (p *producer) publish(batch []record) {
	address := publishers[*publishing]
	if len(batch) == 1 {
		address = publishAsync
	}
	for index, r := range batch {
		p.value = p.appendValue(p.value[:0], r.serial, r.due)
		msg := nats.Msg{Subject: p.subjects[r.partition], Data: p.value}
		if address(&msg, p.inbox, batch, index) {
			p.awaited.Add(1)
		}
		check(p.connection.PublishMsg(&msg))
	}
}

// handleReply finds the sequence without decoding JSON, which would make the load the limit.
func (p *producer) handleReply(msg *nats.Msg) {
	if bytes.Contains(msg.Data, []byte(`"type":"ack"`)) {
		return // Fast ingest's flow control. A request is smaller than its window.
	}
	_, rest, _ := bytes.Cut(msg.Data, []byte(`"seq":`))
	sequence, err := strconv.Atoi(string(rest[:max(bytes.IndexAny(rest, ",}"), 0)]))
	if err != nil || sequence == 0 || !bytes.HasPrefix(msg.Data, []byte(`{"stream"`)) {
		log.Fatalf("the server answered: %s %v", msg.Data, msg.Header)
	}
	serial, _, _ := strings.Cut(msg.Subject[len(p.inbox):], ".")
	p.mutex.Lock()
	p.ledger[must(strconv.Atoi(serial))].sequence = uint32(sequence)
	p.mutex.Unlock()
	p.settle()
}

func (p *producer) settle() {
	if p.awaited.Add(-1) > 0 {
		return
	}
	for index := 0; index < len(p.request); index += p.BatchRecords {
		p.acknowledged.add(time.Since(p.start) - p.request[index].due)
	}
	p.idle <- p
}
