// Package telemetry makes up, loads and compares OpenTelemetry metrics and spans.
package telemetry

import (
	"encoding/binary"
	"fmt"
	"os"

	"github.com/klauspost/compress/zstd"
	"github.com/splunk/stef/go/otel/otelstef"
	"github.com/splunk/stef/go/pdata/metrics"
	"github.com/splunk/stef/go/pdata/traces"
	"github.com/splunk/stef/go/pkg"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/ptrace"

	"stefinterop/fatal"
)

// A Signal is metrics or spans. A batch of either is an OTLP export request in protobuf.
type Signal struct {
	Topic string
	// MakeUp gives batch n, which shares no point or span with another.
	MakeUp func(n int) []byte
	// Items gives each point or span as a batch of its own.
	Items func(batch []byte) [][]byte
	// Carried gives a batch without what STEF drops.
	Carried func(batch []byte) []byte
	// JSON shows a batch.
	JSON func(batch []byte) []byte
	// Stream writes batches unsorted, as the collector's exporter does, with a frame for each.
	Stream func(batches [][]byte, options pkg.WriterOptions) []byte
}

// Signals has them by the name of their root struct.
var Signals = map[string]Signal{
	"Metrics": {"otlp_metrics", makeUpMetrics, points, carriedMetrics, metricsJSON, metricsStream},
	"Spans":   {"otlp_spans", makeUpSpans, spans, carriedSpans, spansJSON, spansStream},
}

// ReadCapture reads a zstd file of batches, each behind a big-endian length of four bytes.
func ReadCapture(path string) (batches [][]byte) {
	rest := fatal.Must(fatal.Must(zstd.NewReader(nil)).DecodeAll(fatal.Must(os.ReadFile(path)), nil))
	for len(rest) > 0 {
		if len(rest) < 4 || int(binary.BigEndian.Uint32(rest)) > len(rest)-4 {
			fatal.Check(fmt.Errorf("%s ends within a batch", path))
		}
		end := 4 + int(binary.BigEndian.Uint32(rest))
		batches, rest = append(batches, rest[4:end]), rest[end:]
	}
	return batches
}

// Metrics parses a batch.
func Metrics(batch []byte) pmetric.Metrics {
	return fatal.Must(new(pmetric.ProtoUnmarshaler).UnmarshalMetrics(batch))
}

// Spans parses a batch.
func Spans(batch []byte) ptrace.Traces {
	return fatal.Must(new(ptrace.ProtoUnmarshaler).UnmarshalTraces(batch))
}

func metricsBatch(m pmetric.Metrics) []byte {
	return fatal.Must(new(pmetric.ProtoMarshaler).MarshalMetrics(m))
}

func spansBatch(t ptrace.Traces) []byte {
	return fatal.Must(new(ptrace.ProtoMarshaler).MarshalTraces(t))
}

func metricsJSON(batch []byte) []byte {
	return fatal.Must(new(pmetric.JSONMarshaler).MarshalMetrics(Metrics(batch)))
}

func spansJSON(batch []byte) []byte {
	return fatal.Must(new(ptrace.JSONMarshaler).MarshalTraces(Spans(batch)))
}

func metricsStream(batches [][]byte, options pkg.WriterOptions) []byte {
	out := &pkg.MemChunkWriter{}
	writer := fatal.Must(otelstef.NewMetricsWriter(out, options))
	for _, batch := range batches {
		fatal.Check(new(metrics.OtlpToStefUnsorted).Convert(Metrics(batch), writer))
		fatal.Check(writer.Flush())
	}
	return out.Bytes()
}

func spansStream(batches [][]byte, options pkg.WriterOptions) []byte {
	out := &pkg.MemChunkWriter{}
	writer := fatal.Must(otelstef.NewSpansWriter(out, options))
	for _, batch := range batches {
		fatal.Check(new(traces.OtlpToStefUnsorted).Convert(Spans(batch), writer))
		fatal.Check(writer.Flush())
	}
	return out.Bytes()
}

// SplitMetrics cuts a batch between resources, after about every `pointsEach` points.
func SplitMetrics(batch []byte, pointsEach int) (batches [][]byte) {
	all, part := Metrics(batch).ResourceMetrics(), pmetric.NewMetrics()
	for i, resource := range all.All() {
		resource.CopyTo(part.ResourceMetrics().AppendEmpty())
		if part.DataPointCount() >= pointsEach || i == all.Len()-1 {
			// The exporter never gets an acknowledgement for a batch without points.
			if part.DataPointCount() > 0 {
				batches = append(batches, metricsBatch(part))
			}
			part = pmetric.NewMetrics()
		}
	}
	return batches
}
