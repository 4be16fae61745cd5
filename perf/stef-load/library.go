package main

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/splunk/stef/go/otel/otelstef"
	"github.com/splunk/stef/go/pdata/metrics"
	"github.com/splunk/stef/go/pkg"
	"go.opentelemetry.io/collector/pdata/pmetric"
)

// The same as in benches/stef.rs.
const (
	patience  = time.Second
	passesMin = 5
)

// A pass reads a whole stream, and counts its records.
type pass func(stream []byte) (uint64, error)

var decoders = map[string]pass{
	"Metrics": decoder(otelstef.NewMetricsReader),
	"Spans":   decoder(otelstef.NewSpansReader),
}

type reader interface {
	Read(pkg.ReadOptions) error
	RecordCount() uint64
}

func decoder[R reader](open func(io.Reader) (R, error)) pass {
	return func(stream []byte) (uint64, error) {
		records, err := open(bytes.NewReader(stream))
		if err != nil {
			return 0, err
		}
		for err == nil {
			err = records.Read(pkg.ReadOptions{})
		}
		return records.RecordCount(), unlessEnd(err)
	}
}

// metricsToOTLP converts a frame at a time, as the collector's receiver does.
func metricsToOTLP(stream []byte) (uint64, error) {
	records, err := otelstef.NewMetricsReader(bytes.NewReader(stream))
	if err != nil {
		return 0, err
	}
	var converter metrics.StefToOtlpUnsorted
	var marshaler pmetric.ProtoMarshaler
	for err == nil {
		var frame pmetric.Metrics
		if frame, err = converter.Convert(records, false); err == nil {
			_, err = marshaler.MarshalMetrics(frame)
		}
	}
	return records.RecordCount(), unlessEnd(err)
}

func unlessEnd(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// timeLibrary gives the time for each record in the quickest pass. The library cannot make OTLP of
// spans.
func timeLibrary(root string, stream []byte) (map[string]float64, error) {
	passes := map[string]pass{"decode_ns": decoders[root]}
	if root == "Metrics" {
		passes["otlp_ns"] = metricsToOTLP
	}
	result := map[string]float64{}
	for name, run := range passes {
		var times []time.Duration
		for started := time.Now(); len(times) < passesMin || time.Since(started) < patience; {
			start := time.Now()
			records, err := run(stream)
			if err != nil {
				return nil, err
			}
			times = append(times, time.Since(start))
			result["records"] = float64(records)
		}
		result[name] = float64(slices.Min(times)) / result["records"]
	}
	return result, nil
}
