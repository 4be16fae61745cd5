// Sends metrics or spans to a broker over STEF, and compares what a Kafka client reads back.
//
//	deliver -stef ADDRESS -kafka ADDRESS [flags] Metrics|Spans [CAPTURE...]
//
// Without captures the data is made up. The last line of output is a report in JSON.
package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"stefinterop/fatal"
	"stefinterop/telemetry"
)

const batchesInFlight = 8

// A sender returns once the batch is acknowledged, and sends it again for as long as it must.
type sender func(batch []byte)

func main() {
	stef := flag.String("stef", "", "the broker's STEF address")
	kafka := flag.String("kafka", "", "the broker's Kafka address")
	zstd := flag.Bool("zstd", false, "compresses the stream")
	crash := flag.Bool("crash", false, "prints a line in mid-stream, and ends only after reading one")
	flag.Parse()
	signal, known := telemetry.Signals[flag.Arg(0)]
	if !known || *stef == "" || *kafka == "" {
		log.Fatal("usage: deliver -stef ADDRESS -kafka ADDRESS [flags] Metrics|Spans [CAPTURE...]")
	}
	time.AfterFunc(2*time.Minute, func() { log.Fatal("not done after two minutes") })

	batches := input(flag.Arg(0), flag.Args()[1:])
	connect := map[string]func(string, bool) sender{"Metrics": exporter, "Spans": library}
	send := connect[flag.Arg(0)](*stef, *zstd)
	if *crash {
		sendThroughCrash(send, batches)
	} else {
		sendAll(send, batches)
	}
	fatal.Check(json.NewEncoder(os.Stdout).Encode(compare(signal, batches, readBack(*kafka, signal.Topic))))
}

func input(root string, captures []string) (batches [][]byte) {
	if len(captures) == 0 {
		for n := range 96 {
			batches = append(batches, telemetry.Signals[root].MakeUp(n))
		}
	}
	for _, path := range captures {
		for _, batch := range telemetry.ReadCapture(path) {
			if root == "Metrics" {
				batches = append(batches, telemetry.SplitMetrics(batch, 500)...)
			} else {
				batches = append(batches, batch)
			}
		}
	}
	return batches
}

func sendAll(send sender, batches [][]byte) {
	var next atomic.Int64
	var senders sync.WaitGroup
	for range batchesInFlight {
		senders.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(batches)); i = next.Add(1) - 1 {
				send(batches[i])
			}
		})
	}
	senders.Wait()
}

// sendThroughCrash asks for the crash when a third is acknowledged, and goes on sending. It holds
// back the last third until the broker has restarted, in case the crash is slow to come.
func sendThroughCrash(send sender, batches [][]byte) {
	third := (len(batches) + 2) / 3
	var acknowledged atomic.Int64
	sendAll(func(batch []byte) {
		send(batch)
		if acknowledged.Add(1) == int64(third) {
			fmt.Println("under way")
		}
	}, batches[:min(2*third, len(batches))])
	fatal.Must(bufio.NewReader(os.Stdin).ReadString('\n'))
	sendAll(send, batches[min(2*third, len(batches)):])
}

func readBack(address, topic string) (batches [][]byte) {
	ctx := context.Background()
	client := fatal.Must(kgo.NewClient(kgo.SeedBrokers(address), kgo.ConsumeTopics(topic)))
	defer client.Close()
	ends := fatal.Must(kadm.NewClient(client).ListEndOffsets(ctx, topic))
	fatal.Check(ends.Error())
	unread := map[int32]int64{}
	for partition, end := range ends[topic] {
		if end.Offset > 0 {
			unread[partition] = end.Offset
		}
	}
	for len(unread) > 0 {
		fetches := client.PollFetches(ctx)
		fatal.Check(fetches.Err())
		for _, record := range fetches.Records() {
			batches = append(batches, record.Value)
			if record.Offset+1 >= unread[record.Partition] {
				delete(unread, record.Partition)
			}
		}
	}
	return batches
}

// A report counts points or spans, apart from Records, which are Kafka's.
type report struct {
	Sent       int `json:"sent"`
	Trimmed    int `json:"trimmed"` // Of those sent, how many had something that STEF drops.
	Records    int `json:"records"`
	Read       int `json:"read"`
	Missing    int `json:"missing"`
	Duplicates int `json:"duplicates"`
	Unexpected int `json:"unexpected"`
}

func compare(signal telemetry.Signal, sent, read [][]byte) report {
	result := report{Records: len(read)}
	show := func(count int, what string, item []byte) {
		if count <= 2 {
			log.Printf("%s: %s", what, signal.JSON(item))
		}
	}
	var expected [][]byte
	owed := map[[sha256.Size]byte]int{}
	for _, batch := range sent {
		for _, item := range signal.Items(batch) {
			carried := signal.Carried(item)
			if !bytes.Equal(carried, item) {
				result.Trimmed++
			}
			expected = append(expected, carried)
			owed[sha256.Sum256(carried)]++
		}
	}
	result.Sent = len(expected)
	for _, batch := range read {
		for _, item := range signal.Items(batch) {
			result.Read++
			key := sha256.Sum256(item)
			switch count, wasSent := owed[key]; {
			case !wasSent:
				result.Unexpected++
				show(result.Unexpected, "unexpected", item)
			case count == 0:
				result.Duplicates++
			default:
				owed[key]--
			}
		}
	}
	for _, item := range expected {
		if key := sha256.Sum256(item); owed[key] > 0 {
			owed[key]--
			result.Missing++
			show(result.Missing, "missing", item)
		}
	}
	return result
}
