package main

import (
	"os"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sys/unix"
)

// A writer is one run of a topic's load: its producers, and its consumers at the tail.
type writer struct {
	*topic
	idle        chan *producer
	connections []*nats.Conn
	start       time.Time
	records     int
	// Deliveries that are yet to come, and one more until the writing has ended.
	undelivered atomic.Int64
	drained     chan struct{}

	acknowledged, delivered latencies
}

func newWriter(t *topic) *writer {
	w := &writer{topic: t, idle: make(chan *producer, t.Producers), drained: make(chan struct{})}
	w.undelivered.Store(1)
	for index := range t.Producers {
		p := newProducer(w, index)
		w.connections = append(w.connections, p.connection)
		w.idle <- p
	}
	for _, tail := range connectAll(t.Tails) {
		w.connections = append(w.connections, tail.Conn())
		for stream := range t.streams {
			t.consume(tail, len(t.streams), stream, jetstream.DeliverNewPolicy, w.handleDelivery)
		}
		check(tail.Conn().Flush())
	}
	return w
}

func (w *writer) handleDelivery(record message) {
	if (record.serial+1)%w.BatchRecords == 0 {
		w.delivered.add(time.Since(w.start) - record.due)
	}
	w.countDelivery()
}

func (w *writer) countDelivery() {
	if w.undelivered.Add(-1) == 0 {
		close(w.drained)
	}
}

// run writes until a limit is reached or stop is closed, and then until all is acknowledged and
// delivered. As in `streamflow bench`, a schedule's backlog is still sent.
func (w *writer) run(duration time.Duration, recordsMax int, stop <-chan struct{}) {
	alarm := newAlarm()
	defer alarm.file.Close()
	w.start = time.Now()
	for {
		p := await(w.idle)
		alarm.sleep(w.due(0) - time.Since(w.start))
		select {
		case <-stop:
			duration, stop = time.Since(w.start), nil
		default:
		}
		now := time.Since(w.start)
		p.request = p.request[:0]
		for range w.RequestBatches {
			due := w.due(now)
			if due > now || due >= duration || w.records >= recordsMax {
				break
			}
			w.addBatch(p, due)
		}
		if len(p.request) == 0 {
			break
		}
		w.undelivered.Add(int64(len(p.request) * w.Tails))
		p.send()
	}
	for range w.Producers - 1 {
		await(w.idle)
	}
	w.countDelivery()
	await(w.drained)
	for _, connection := range w.connections {
		connection.Close()
	}
}

// due is when the next batch should be sent, which is now unless there is a schedule.
func (w *writer) due(now time.Duration) time.Duration {
	if w.Rate == 0 {
		return now
	}
	return time.Duration(w.records) * time.Second / time.Duration(w.Rate)
}

func (w *writer) addBatch(p *producer, due time.Duration) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	partition := p.pickPartition(len(w.ledger))
	for range w.BatchRecords {
		p.request = append(p.request, record{len(w.ledger), partition, due})
		w.ledger = append(w.ledger, entry{partition: uint32(partition)})
	}
	w.records += w.BatchRecords
}

// An alarm is a timerfd. time.Sleep can be a millisecond late, which would count against the server.
type alarm struct {
	descriptor int
	file       *os.File
}

func newAlarm() alarm {
	descriptor := must(unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC))
	return alarm{descriptor, os.NewFile(uintptr(descriptor), "alarm")}
}

func (a alarm) sleep(duration time.Duration) {
	if duration > 0 {
		check(unix.TimerfdSettime(a.descriptor, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(duration))}, nil))
		must(a.file.Read(make([]byte, 8)))
	}
}
