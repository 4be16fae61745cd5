package main

import (
	"encoding/json"
	"math"
	"math/bits"

	"github.com/splunk/stef/go/pkg"
	"github.com/splunk/stef/go/pkg/codecs"
	"github.com/splunk/stef/go/pkg/schema"

	"stefinterop/fatal"
)

// An encoder fills one column. Those of primitives are the Go library's.
type encoder struct {
	encode  func(v, old value)
	collect func()
	reset   func()
}

type codec interface {
	CollectColumns(*pkg.WriteColumnSet)
	Reset()
}

// build makes the encoders of a type and its descendants. A type that is among its own ancestors
// shares that ancestor's columns.
func (w *writer) build(t *schema.FieldType, column func() *pkg.WriteColumnSet) *encoder {
	name := t.Struct + t.MultiMap
	if t.Array != nil {
		name = "[]" + t.Array.ElemType.Struct + t.Array.ElemType.MultiMap
	}
	if ancestor := w.ancestors[name]; ancestor != nil {
		return ancestor
	}
	e, columns := &encoder{reset: func() {}}, column()
	w.encoders = append(w.encoders, e)
	if t.Primitive != nil {
		c := w.primitive(e, t, columns)
		e.collect, e.reset = func() { c.CollectColumns(columns) }, c.Reset
		return e
	}
	w.ancestors[name] = e
	defer delete(w.ancestors, name)
	child := func(t *schema.FieldType) *encoder { return w.build(t, columns.AddSubColumn) }

	if t.MultimapDef != nil {
		out := &pkg.BytesWriter{}
		e.collect = func() { columns.SetBytes(out) }
		e.encode = multimap(out, child(itemType(t, 0)), child(itemType(t, 1)))
		return e
	}
	out := &pkg.BitsWriter{}
	e.collect = func() { columns.SetBits(out) }
	if t.Array != nil {
		e.encode = array(out, child(itemType(t, 0)))
		return e
	}
	var fields []*encoder
	for _, field := range t.StructDef.Fields {
		fields = append(fields, child(&field.FieldType))
	}
	switch {
	case t.StructDef.OneOf:
		e.encode = oneof(out, fields)
	case t.StructDef.DictName != "":
		e.encode = w.throughDictionary(out, t, structure(out, t.StructDef, fields))
	default:
		e.encode = structure(out, t.StructDef, fields)
	}
	return e
}

func (w *writer) primitive(e *encoder, t *schema.FieldType, columns *pkg.WriteColumnSet) codec {
	switch t.Primitive.Type {
	case schema.PrimitiveTypeBool:
		c := &codecs.BoolEncoder{}
		fatal.Check(c.Init(&w.limiter, columns))
		e.encode = func(v, _ value) { c.Encode(v.bits != 0) }
		return c
	case schema.PrimitiveTypeInt64, schema.PrimitiveTypeUint64:
		c := &codecs.Uint64Encoder{}
		fatal.Check(c.Init(&w.limiter, columns))
		e.encode = func(v, _ value) { c.Encode(v.bits) }
		return c
	case schema.PrimitiveTypeFloat64:
		c := &codecs.Float64Encoder{}
		fatal.Check(c.Init(&w.limiter, columns))
		e.encode = func(v, _ value) { c.Encode(math.Float64frombits(v.bits)) }
		return c
	}
	if t.DictName == "" {
		c := &codecs.StringEncoder{}
		fatal.Check(c.Init(&w.limiter, columns))
		e.encode = func(v, _ value) { c.Encode(v.text) }
		return c
	}
	if w.texts[t.DictName] == nil {
		w.texts[t.DictName] = &codecs.StringDictEncoderDict{}
		w.texts[t.DictName].Init(&w.limiter)
	}
	c := &codecs.StringDictEncoder{}
	fatal.Check(c.Init(w.texts[t.DictName], &w.limiter, columns))
	e.encode = func(v, _ value) { c.Encode(v.text) }
	return c
}

func structure(out *pkg.BitsWriter, def *schema.Struct, fields []*encoder) func(v, old value) {
	return func(v, old value) {
		var changed, present uint64
		var optionals uint
		for i, field := range def.Fields {
			if !v.item(i).equal(old.item(i)) {
				changed |= 1 << i
			}
			if v.item(i).present {
				present |= 1 << optionals
			}
			if field.Optional {
				optionals++
			}
		}
		out.WriteBits(changed, uint(len(fields)))
		out.WriteBits(present, optionals)
		for i, field := range def.Fields {
			if changed>>i&1 == 1 && (!field.Optional || v.item(i).present) {
				fields[i].encode(v.item(i), old.item(i))
			}
		}
	}
}

func (w *writer) throughDictionary(
	out *pkg.BitsWriter, t *schema.FieldType, inFull func(v, old value),
) func(v, old value) {
	entries := w.structs[t.StructDef.DictName]
	if entries == nil {
		entries = map[string]uint64{}
		w.structs[t.StructDef.DictName] = entries
	}
	return func(v, old value) {
		key := string(fatal.Must(json.Marshal(w.json(t, v))))
		if index, known := entries[key]; known {
			out.WriteBit(0)
			out.WriteUvarintCompact(index)
			return
		}
		out.WriteBit(1)
		inFull(v, old)
		entries[key] = uint64(len(entries) + 1)
		w.limiter.AddDictElemSize(uint(len(key)))
	}
}

func oneof(out *pkg.BitsWriter, fields []*encoder) func(v, old value) {
	return func(v, old value) {
		out.WriteBits(v.bits, uint(bits.Len(uint(len(fields)+1))))
		if v.bits != old.bits {
			old = value{}
		}
		if v.bits != 0 {
			fields[v.bits-1].encode(v.item(0), old.item(0))
		}
	}
}

func array(out *pkg.BitsWriter, element *encoder) func(v, old value) {
	return func(v, old value) {
		out.WriteUvarintCompact(uint64(len(v.items)))
		for i, item := range v.items {
			element.encode(item, old.item(i))
		}
	}
}

func multimap(out *pkg.BytesWriter, keys, values *encoder) func(v, old value) {
	return func(v, old value) {
		pairs := len(v.items) / 2
		keepsKeys := len(v.items) == len(old.items) && pairs > 0 && pairs < 63
		var changed uint64
		for i := range pairs {
			keepsKeys = keepsKeys && v.item(2*i).equal(old.item(2*i))
			if !v.item(2*i + 1).equal(old.item(2*i + 1)) {
				changed |= 1 << i
			}
		}
		if keepsKeys {
			out.WriteUvarint(changed << 1)
		} else {
			out.WriteUvarint(uint64(pairs)<<1 | 1)
		}
		for i := range pairs {
			if !keepsKeys {
				keys.encode(v.item(2*i), old.item(2*i))
			}
			if !keepsKeys || changed>>i&1 == 1 {
				values.encode(v.item(2*i+1), old.item(2*i+1))
			}
		}
	}
}
