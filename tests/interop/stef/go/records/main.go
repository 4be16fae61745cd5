// Writes random records of a schema under each of the writer's options.
//
//	records [flags] SCHEMA ROOT PREFIX
//
// Each PREFIX.CASE.bin is a stream, and PREFIX.CASE.jsonl has the records that it must decode to.
package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"hash/crc32"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"strings"

	"github.com/splunk/stef/go/pkg"
	"github.com/splunk/stef/go/pkg/idl"
	"github.com/splunk/stef/go/pkg/schema"

	"stefinterop/fatal"
)

const (
	zstd       = pkg.CompressionZstd
	frameBytes = 400
	everyFlag  = pkg.RestartDictionaries | pkg.RestartCompression | pkg.RestartCodecs
)

func restarting(flags pkg.FrameFlags, compression pkg.Compression) pkg.WriterOptions {
	return pkg.WriterOptions{
		FrameRestartFlags:            flags,
		Compression:                  compression,
		MaxUncompressedFrameByteSize: frameBytes,
	}
}

var cases = map[string]pkg.WriterOptions{
	"plain":                {},
	"zstd":                 {Compression: zstd},
	"descriptor":           {IncludeDescriptor: true, UserData: map[string]string{"from": "test"}},
	"small-frames":         restarting(0, pkg.CompressionNone),
	"small-zstd-frames":    restarting(0, zstd),
	"small-dictionaries":   {MaxTotalDictSize: 600},
	"restart-dictionaries": restarting(pkg.RestartDictionaries, pkg.CompressionNone),
	"restart-compression":  restarting(pkg.RestartCompression, zstd),
	"restart-codecs":       restarting(pkg.RestartCodecs, pkg.CompressionNone),
	"restart-all":          restarting(everyFlag, zstd),
	// The writer lacks the last field of each struct and oneof.
	"older": {IncludeDescriptor: true, MaxUncompressedFrameByteSize: frameBytes},
}

func main() {
	count := flag.Int("count", 200, "records in each stream")
	seed := flag.Uint64("seed", 1, "decides the records")
	small := flag.Bool("small", false, "makes short records, and lowers the limits to suit")
	only := flag.String("cases", "", "these cases only, with commas between")
	flag.Parse()
	if flag.NArg() != 3 {
		log.Fatal("usage: records [flags] SCHEMA ROOT PREFIX")
	}
	for name, options := range cases {
		if *only != "" && !slices.Contains(strings.Split(*only, ","), name) {
			continue
		}
		m := parse(flag.Arg(0), flag.Arg(1), name == "older")
		if options.IncludeDescriptor {
			options.Schema = new(schema.NewWireSchema(m.Schema, m.root.Struct))
		}
		random := rand.New(rand.NewPCG(*seed, uint64(crc32.ChecksumIEEE([]byte(name)))))
		g := generator{model: m, Rand: random, depthMax: 6, seen: map[string][]value{}, small: *small}
		if *small {
			g.depthMax = 4
			options.MaxUncompressedFrameByteSize /= 5
			options.MaxTotalDictSize /= 3
		}
		var records []value
		var record value
		for range *count {
			record = g.change(m.root, record, 0)
			records = append(records, record)
		}
		write(flag.Arg(2)+"."+name, m, options, records)
	}
}

func parse(path, root string, older bool) model {
	parsed := fatal.Must(idl.Parse(fatal.Must(os.ReadFile(path)), path))
	if parsed.Structs[root] == nil {
		log.Fatalf("%s has no struct %s", path, root)
	}
	if older {
		for _, def := range parsed.Structs {
			def.Fields = def.Fields[:max(1, len(def.Fields)-1)]
		}
	}
	return model{parsed, &schema.FieldType{Struct: root, StructDef: parsed.Structs[root]}}
}

func write(prefix string, m model, options pkg.WriterOptions, records []value) {
	stream := writeBySchema(m, options, records)
	save(prefix, stream, m.lines(records))
	library, exists := published[m.root.Struct]
	if !exists {
		return
	}
	// This is what vouches for our writer where there is no generated code.
	if read := m.lines(library.read(m, stream)); !bytes.Equal(read, m.lines(records)) {
		fatal.Check(os.WriteFile(prefix+".read", read, 0o644))
		log.Fatalf("%[1]s.read, which the Go library read, differs from %[1]s.jsonl", prefix)
	}
	// The library's own reader has the last word on what its writer wrote.
	stream = library.write(m, options, records)
	save(prefix+"-generated", stream, m.lines(library.read(m, stream)))
}

func (m model) lines(records []value) []byte {
	var out bytes.Buffer
	for _, record := range records {
		fatal.Check(json.NewEncoder(&out).Encode(m.json(m.root, record)))
	}
	return out.Bytes()
}

func save(prefix string, stream, lines []byte) {
	fatal.Check(os.WriteFile(prefix+".bin", stream, 0o644))
	fatal.Check(os.WriteFile(prefix+".jsonl", lines, 0o644))
}
