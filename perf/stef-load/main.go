// Times STEF's Go library on a stream's file, or sends that stream to a broker again and again.
//
//	stef-load time Metrics|Spans FILE
//	stef-load [flags] send Metrics|Spans FILE
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"log"
	"os"
	"time"
)

func main() {
	address := flag.String("address", "", "the broker's STEF address")
	duration := flag.Duration("duration", 30*time.Second, "how long to send")
	streams := flag.Int("streams", 1, "how many streams are open at once")
	flag.Parse()
	log.SetFlags(0)
	result, err := run(*address, *duration, *streams)
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(result)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(address string, duration time.Duration, streams int) (map[string]float64, error) {
	usage := errors.New("usage: stef-load [-address ADDRESS] time|send Metrics|Spans FILE")
	command, root := flag.Arg(0), flag.Arg(1)
	if flag.NArg() != 3 || decoders[root] == nil {
		return nil, usage
	}
	stream, err := os.ReadFile(flag.Arg(2))
	switch {
	case err != nil:
		return nil, err
	case command == "time":
		return timeLibrary(root, stream)
	case command == "send" && address != "":
		return keepBusy(address, root, stream, duration, streams)
	default:
		return nil, usage
	}
}
