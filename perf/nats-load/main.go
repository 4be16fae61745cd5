// Command nats-load puts NATS JetStream under one of the loads of `streamflow bench`, reads back
// what it wrote, and prints figures with the same names. The server's command follows the flags.
package main

import (
	"encoding/json"
	"flag"
	"log"
	"math"
	"os"
	"os/exec"
	"time"
)

// How long the server may keep the load waiting before the run fails.
const stallMax = time.Minute

const replayConsumers = 4

// A shape is as `streamflow bench --json` prints it.
type shape struct {
	Partitions     int
	RecordBytes    int `json:"record_bytes"`
	BatchRecords   int `json:"batch_records"`
	RequestBatches int `json:"request_batches"`
	Keyed          bool
	Producers      int
	Tails          int
	Rate           int
}

func (s *shape) parse(text string) error { return json.Unmarshal([]byte(text), s) }

var (
	address       = flag.String("address", "", "where the server will listen, as HOST:PORT")
	streams       = flag.Int("streams", 1, "streams that share the partitions, each of which is a subject")
	publishing    = flag.String("publishing", "async", "async, fast or atomic")
	duration      = flag.Duration("duration", 3*time.Second, "how long to write")
	warmup        = flag.Duration("warmup", 500*time.Millisecond, "how long to write before that")
	bytesMax      = flag.Int("bytes-max", 1<<30, "stop after this many bytes of values")
	beforeWriting = flag.String("before-writing", "", "a shell command to run before the warm-up")
	beforeReplay  = flag.String("before-replay", "", "a shell command that drops the server's files from the page cache")
)

func main() {
	var load, during shape
	flag.Func("shape", "the load, as JSON", load.parse)
	flag.Func("replay-during", "replay what was written, beside this load", during.parse)
	flag.Parse()
	log.SetFlags(0)
	if *address == "" || flag.NArg() == 0 || load.Producers == 0 || publishers[*publishing] == nil {
		log.Fatal("-address, -shape and the server's command are needed, and -publishing is async, fast or atomic")
	}

	startServer()
	defer stopServer(os.Kill)
	written := newTopic("load", load)
	shell(*beforeWriting)
	records := *bytesMax / load.RecordBytes
	newWriter(written).run(*warmup, records/5, nil)

	results := map[string]figures{}
	writer := newWriter(written)
	start := startMeter()
	writer.run(*duration, records, nil)
	if during.Producers == 0 {
		results["write"] = start.figures(writer.records, load.RecordBytes, time.Since(start.at), writer)
	} else {
		background := newTopic("during", during)
		results["replay-one"] = replay(written, 1, background)
		results["replay-all"] = replay(written, load.Partitions, background)
		background.verify()
	}
	verified := written.verify()
	for _, result := range results {
		result["verified_records"] = float64(verified)
	}
	check(json.NewEncoder(os.Stdout).Encode(results))
}

// replay reads the first partitions of stored from their start, while background is written.
func replay(stored *topic, partitions int, background *topic) figures {
	if len(stored.streams) != stored.Partitions {
		log.Fatal("a replay needs a stream for each partition")
	}
	stopServer(os.Interrupt)
	startServer()
	shell(*beforeReplay)
	writer := newWriter(background)
	connections := connectAll(min(replayConsumers, partitions))
	done := make(chan struct{})
	var records int
	var elapsed time.Duration
	start := startMeter()
	go func() {
		records = stored.readStored(connections, partitions, func(message) {})
		elapsed = time.Since(start.at)
		close(done)
	}()
	writer.run(math.MaxInt64, math.MaxInt, done)
	result := start.figures(records, stored.RecordBytes, elapsed, writer)
	result["written_records_per_second"] = float64(writer.records) / time.Since(start.at).Seconds()
	return result
}

func shell(command string) {
	if output, err := exec.Command("sh", "-c", command).CombinedOutput(); err != nil {
		log.Fatalf("`%s` failed (%v): %s", command, err, output)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// await returns the channel's next value, and ends the program if the server stalls.
func await[T any](channel <-chan T) (value T) {
	select {
	case value = <-channel:
		return value
	default:
	}
	select {
	case value = <-channel:
	case <-time.After(stallMax):
		log.Fatalf("the server has kept the load waiting for %v", stallMax)
	}
	return value
}
