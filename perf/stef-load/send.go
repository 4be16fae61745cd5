package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/splunk/stef/go/grpc/stef_proto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

const messageBytes = 256 << 10

// keepBusy sends bytes that are encoded already, so that the broker is the limit. A stream cannot
// be repeated within itself, so each pass opens a new one.
func keepBusy(
	address, root string, stream []byte, duration time.Duration, streams int,
) (map[string]float64, error) {
	records, err := decoders[root](stream)
	if err != nil {
		return nil, err
	}
	connection, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	defer connection.Close()
	destination := stef_proto.NewSTEFDestinationClient(connection)

	var passes atomic.Uint64
	var senders sync.WaitGroup
	failures := make([]error, streams)
	started := time.Now()
	for i := range failures {
		senders.Go(func() {
			for failures[i] == nil && time.Since(started) < duration {
				failures[i] = sendOnce(destination, root, stream, records)
				passes.Add(1)
			}
		})
	}
	senders.Wait()
	total := float64(passes.Load() * records)
	rate := total / time.Since(started).Seconds()
	return map[string]float64{"records": total, "records_per_s": rate}, errors.Join(failures...)
}

// sendOnce returns when the last record is acknowledged.
func sendOnce(
	destination stef_proto.STEFDestinationClient, root string, stream []byte, records uint64,
) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	call, err := destination.Stream(ctx)
	if err != nil {
		return err
	}
	// Whatever makes a send fail also ends the call, so Recv reports it, with its cause.
	go func() {
		first := &stef_proto.STEFClientFirstMessage{RootStructName: root}
		_ = call.Send(&stef_proto.STEFClientMessage{FirstMessage: first})
		left := len(stream)
		for piece := range slices.Chunk(stream, messageBytes) {
			left -= len(piece)
			_ = call.Send(&stef_proto.STEFClientMessage{StefBytes: piece, IsEndOfChunk: left == 0})
		}
		_ = call.CloseSend()
	}()
	for acknowledged := uint64(0); acknowledged < records; {
		message, err := call.Recv()
		if err != nil {
			return fmt.Errorf("after %d of %d records: %w", acknowledged, records, err)
		}
		if bad := message.GetResponse().GetBadDataRecordIdRanges(); len(bad) > 0 {
			return fmt.Errorf("the broker reports bad records: %v", bad)
		}
		acknowledged = message.GetResponse().GetAckRecordId()
	}
	return nil
}
