package main

import (
	"context"
	"errors"
	"log"
	"sync"
	"time"

	"github.com/open-telemetry/opentelemetry-collector-contrib/exporter/stefexporter"
	stefgrpc "github.com/splunk/stef/go/grpc"
	"github.com/splunk/stef/go/grpc/stef_proto"
	"github.com/splunk/stef/go/otel/otelstef"
	"github.com/splunk/stef/go/pdata/traces"
	"github.com/splunk/stef/go/pkg"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/exporter/exportertest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"stefinterop/fatal"
	"stefinterop/telemetry"
)

// exporter sends metrics with the collector's exporter, which does its own retrying.
func exporter(address string, zstd bool) sender {
	factory := stefexporter.NewFactory()
	config := factory.CreateDefaultConfig().(*stefexporter.Config)
	config.Endpoint = address
	config.TLS.Insecure = true
	if zstd {
		config.Compression = "zstd"
	}
	config.QueueConfig.Get().WaitForResult = true
	// Batches that a crash cuts off wait out this timeout, which is 15 s by default.
	config.Timeout = 4 * time.Second
	config.RetryConfig.InitialInterval = 100 * time.Millisecond

	ctx := context.Background()
	metrics := fatal.Must(factory.CreateMetrics(ctx, exportertest.NewNopSettings(factory.Type()), config))
	fatal.Check(metrics.Start(ctx, componenttest.NewNopHost()))
	return func(batch []byte) { fatal.Check(metrics.ConsumeMetrics(ctx, telemetry.Metrics(batch))) }
}

// library sends spans, which the exporter cannot, with the Go library's client.
func library(address string, zstd bool) sender {
	plain := grpc.WithTransportCredentials(insecure.NewCredentials())
	destination := stef_proto.NewSTEFDestinationClient(fatal.Must(grpc.NewClient(address, plain)))
	var writing sync.Mutex
	var current *stream
	attempt := func(batch []byte) (err error) {
		writing.Lock()
		if current == nil || !current.isOpen() {
			current, err = open(destination, zstd)
		}
		s, last := current, uint64(0)
		if err == nil {
			last, err = s.write(batch)
		}
		writing.Unlock()
		if err != nil {
			return err
		}
		return s.await(last)
	}
	return func(batch []byte) {
		for err := attempt(batch); err != nil; err = attempt(batch) {
			log.Print("sending again: ", err)
			time.Sleep(300 * time.Millisecond)
		}
	}
}

type stream struct {
	writer       *otelstef.SpansWriter
	changed      *sync.Cond
	acknowledged uint64
	ended        error
}

func open(destination stef_proto.STEFDestinationClient, zstd bool) (*stream, error) {
	s := &stream{changed: sync.NewCond(&sync.Mutex{})}
	schema := fatal.Must(otelstef.SpansWireSchema())
	client := fatal.Must(stefgrpc.NewClient(stefgrpc.ClientSettings{
		GrpcClient:   destination,
		ClientSchema: stefgrpc.ClientSchema{RootStructName: "Spans", WireSchema: &schema},
		Callbacks: stefgrpc.ClientCallbacks{
			OnAck: func(id uint64) error {
				s.update(func() { s.acknowledged = id })
				return nil
			},
			OnDisconnect: func(err error) {
				s.update(func() { s.ended = errors.Join(errors.New("the stream ended"), err) })
			},
		},
	}))
	chunks, options, err := client.Connect(context.Background())
	if err != nil {
		return nil, err
	}
	if zstd {
		options.Compression = pkg.CompressionZstd
	}
	s.writer, err = otelstef.NewSpansWriter(chunks, options)
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (s *stream) update(change func()) {
	s.changed.L.Lock()
	defer s.changed.L.Unlock()
	change()
	s.changed.Broadcast()
}

func (s *stream) isOpen() bool {
	s.changed.L.Lock()
	defer s.changed.L.Unlock()
	return s.ended == nil
}

// write gives the id of the batch's last record.
func (s *stream) write(batch []byte) (uint64, error) {
	err := new(traces.OtlpToStefUnsorted).Convert(telemetry.Spans(batch), s.writer)
	if err == nil {
		err = s.writer.Flush()
	}
	if err != nil {
		s.update(func() { s.ended = err })
	}
	return s.writer.RecordCount(), err
}

func (s *stream) await(id uint64) error {
	s.changed.L.Lock()
	defer s.changed.L.Unlock()
	for s.acknowledged < id {
		if s.ended != nil {
			return s.ended
		}
		s.changed.Wait()
	}
	return nil
}
