// Writes OpenTelemetry data as the collector's exporter would send it.
//
//	samples [-capture FILE] Metrics|Spans PREFIX
//
// PREFIX.bin is the stream and PREFIX.zstd.bin the same with zstd. Without a capture the data is
// made up, and PREFIX.otlp is the export request that either must become.
package main

import (
	"flag"
	"log"
	"os"

	"github.com/splunk/stef/go/pkg"

	"stefinterop/fatal"
	"stefinterop/telemetry"
)

func main() {
	capture := flag.String("capture", "", "a zstd file of OTLP batches, each behind its length")
	flag.Parse()
	signal, known := telemetry.Signals[flag.Arg(0)]
	if !known || flag.NArg() != 2 {
		log.Fatal("usage: samples [-capture FILE] Metrics|Spans PREFIX")
	}
	save := func(ending string, content []byte) {
		fatal.Check(os.WriteFile(flag.Arg(1)+ending, content, 0o644))
	}
	batches := [][]byte{signal.MakeUp(0)}
	if *capture != "" {
		batches = telemetry.ReadCapture(*capture)
	} else {
		save(".otlp", signal.Carried(batches[0]))
	}
	save(".bin", signal.Stream(batches, pkg.WriterOptions{}))
	save(".zstd.bin", signal.Stream(batches, pkg.WriterOptions{Compression: pkg.CompressionZstd}))
}
