package main

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"

	"github.com/splunk/stef/go/pkg/schema"
)

// A generator makes each record by changing parts of the one before, as STEF expects.
type generator struct {
	model
	*rand.Rand
	depthMax int
	// Earlier values of dictionary structs, to be used again.
	seen map[string][]value
	// Keeps to what is short in JSON, and exact even in a parser that rounds floats carelessly.
	small bool
}

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func pick[T any](g *generator, from ...T) T { return from[g.IntN(len(from))] }

func (g *generator) change(t *schema.FieldType, old value, depth int) value {
	switch {
	case depth > 0 && g.oneIn(4):
		return old
	case depth > g.depthMax || depth > 0 && g.oneIn(12):
		return value{}
	case t.Primitive != nil:
		return g.primitive(t, old)
	case t.StructDef == nil:
		return g.container(t, old, depth)
	case t.StructDef.OneOf:
		return g.oneof(t.StructDef, old, depth)
	default:
		return g.structure(t.StructDef, old, depth)
	}
}

func (g *generator) structure(def *schema.Struct, old value, depth int) (v value) {
	if seen := g.seen[def.Name]; len(seen) > 0 && g.oneIn(2) {
		return pick(g, seen...)
	}
	for i, field := range def.Fields {
		var item value
		if !field.Optional || !g.oneIn(3) {
			item = g.change(&field.FieldType, old.item(i), depth+1)
			item.present = field.Optional
		}
		v.items = append(v.items, item)
	}
	// A large value that is nested in its own kind again and again would grow without end.
	if def.DictName != "" && size(v) < 100 {
		g.seen[def.Name] = append(g.seen[def.Name], v)
	}
	return v
}

func size(v value) int {
	total := 1
	for _, item := range v.items {
		total += size(item)
	}
	return total
}

func (g *generator) oneof(def *schema.Struct, old value, depth int) value {
	if old.bits == 0 || g.oneIn(2) {
		old = value{bits: g.Uint64N(uint64(len(def.Fields)) + 1)}
	}
	if old.bits == 0 {
		return old
	}
	choice := g.change(&def.Fields[old.bits-1].FieldType, old.item(0), depth+1)
	return value{bits: old.bits, items: []value{choice}}
}

func (g *generator) container(t *schema.FieldType, old value, depth int) (v value) {
	width := 1
	if t.MultimapDef != nil {
		width = 2
	}
	count := len(old.items)
	keepsKeys := count > 0 && g.oneIn(2)
	if !keepsKeys {
		count = width * g.IntN(4)
		if !g.small && g.oneIn(60) {
			// Around the most pairs that a multimap's mask of changed values covers.
			count = width * (60 + g.IntN(6))
		}
	}
	if count > 8 {
		depth = max(depth, g.depthMax-1)
	}
	for i := range count {
		item := old.item(i)
		if isKey := width == 2 && i%2 == 0; !isKey || !keepsKeys {
			item = g.change(itemType(t, i), item, depth+1)
		}
		v.items = append(v.items, item)
	}
	return v
}

func (g *generator) primitive(t *schema.FieldType, old value) value {
	if t.Enum != "" && !g.oneIn(8) {
		return value{bits: pick(g, g.Enums[t.Enum].Fields...).Value}
	}
	switch t.Primitive.Type {
	case schema.PrimitiveTypeBool:
		return value{bits: g.Uint64N(2)}
	case schema.PrimitiveTypeInt64, schema.PrimitiveTypeUint64:
		extreme := pick[uint64](g, math.MaxUint64, math.MaxInt64, 1<<63)
		return value{bits: pick(g, old.bits+1, g.Uint64N(200), g.Uint64()>>g.IntN(64), extreme)}
	case schema.PrimitiveTypeFloat64:
		special := pick(g, math.NaN(), math.Inf(1), math.Inf(-1), math.Copysign(0, -1))
		bits := math.Float64bits(pick(g, special, float64(g.IntN(9)), float64(g.IntN(9999))/100))
		if !g.small {
			bits = pick(g, bits, bits, g.Uint64(), old.bits^1<<g.IntN(64))
		}
		// The generated readers and writers take -0 for 0 when they copy it.
		if _, exists := published[g.root.Struct]; exists && bits == 1<<63 {
			bits = 0
		}
		return value{bits: bits}
	default:
		return value{text: g.text()}
	}
}

func (g *generator) text() string {
	switch {
	case g.oneIn(12):
		return string(binary.LittleEndian.AppendUint32(nil, g.Uint32()))
	case !g.small && g.oneIn(50):
		return strings.Repeat("long ", g.IntN(100))
	case g.oneIn(3):
		// Texts of under two bytes stay out of dictionaries.
		return pick(g, "", "x", "é", "a\"b\\c\n\x00", "雪🌊")
	default:
		return "w" + strconv.Itoa(g.IntN(1<<g.IntN(10)))
	}
}
