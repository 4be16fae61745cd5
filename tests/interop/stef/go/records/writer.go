package main

import (
	"bytes"
	"encoding/binary"

	"github.com/splunk/stef/go/pkg"
	"github.com/splunk/stef/go/pkg/codecs"

	"stefinterop/fatal"
)

// A writer is driven by a schema, where the Go library's are generated from one. The generator is
// not a published module. Headers, frames, compression, limits and primitives are the library's.
type writer struct {
	model
	frames    pkg.FrameEncoder
	buffers   pkg.WriteBufs
	limiter   pkg.SizeLimiter
	encoders  []*encoder
	ancestors map[string]*encoder
	texts     map[string]*codecs.StringDictEncoderDict
	structs   map[string]map[string]uint64
}

func writeBySchema(m model, options pkg.WriterOptions, records []value) []byte {
	w := &writer{
		model:     m,
		ancestors: map[string]*encoder{},
		texts:     map[string]*codecs.StringDictEncoderDict{},
		structs:   map[string]map[string]uint64{},
	}
	w.limiter.Init(&options)
	root := w.build(m.root, func() *pkg.WriteColumnSet { return &w.buffers.Columns })
	out := &pkg.MemChunkWriter{}
	w.writeHeaders(out, options)

	var old value
	var flags pkg.FrameFlags
	var pending uint64
	for i, record := range records {
		root.encode(record, old)
		old = record
		pending++
		full := w.limiter.DictLimitReached()
		if full || w.limiter.FrameLimitReached() || i == len(records)-1 {
			w.writeFrame(flags, pending)
			flags, pending = options.FrameRestartFlags, 0
			if full {
				flags |= pkg.RestartDictionaries
			}
			w.restart(flags)
		}
	}
	return out.Bytes()
}

func (w *writer) writeHeaders(out pkg.ChunkWriter, options pkg.WriterOptions) {
	fixed := append([]byte(pkg.HdrSignature), 2, pkg.HdrFormatVersion, byte(options.Compression))
	fatal.Check(out.WriteChunk(fixed, nil))
	var wireSchema, variable bytes.Buffer
	if options.Schema != nil {
		fatal.Check(options.Schema.Serialize(&wireSchema))
	}
	header := pkg.VarHeader{SchemaWireBytes: wireSchema.Bytes(), UserData: options.UserData}
	fatal.Check(header.Serialize(&variable))
	fatal.Check(w.frames.Init(out, options.Compression))
	fatal.Must(w.frames.Write(variable.Bytes()))
	fatal.Check(w.frames.CloseFrame())
}

func (w *writer) writeFrame(flags pkg.FrameFlags, records uint64) {
	w.frames.OpenFrame(flags)
	fatal.Must(w.frames.Write(binary.AppendUvarint(nil, records)))
	for _, e := range w.encoders {
		e.collect()
	}
	fatal.Check(w.buffers.WriteTo(&w.frames))
	fatal.Check(w.frames.CloseFrame())
	w.limiter.ResetFrameSize()
}

func (w *writer) restart(flags pkg.FrameFlags) {
	if flags&pkg.RestartCodecs != 0 {
		for _, e := range w.encoders {
			e.reset()
		}
	}
	if flags&pkg.RestartDictionaries != 0 {
		w.limiter.ResetDict()
		for _, dictionary := range w.texts {
			dictionary.Reset()
		}
		for _, dictionary := range w.structs {
			clear(dictionary)
		}
	}
}
