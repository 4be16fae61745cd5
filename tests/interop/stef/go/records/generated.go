package main

import (
	"bytes"
	"errors"
	"io"
	"math"
	"reflect"

	"github.com/splunk/stef/go/otel/otelstef"
	"github.com/splunk/stef/go/pkg"
	"github.com/splunk/stef/go/pkg/schema"

	"stefinterop/fatal"
)

// The Go library's generated code for a root, which is used through reflection.
type generated struct{ newWriter, newReader any }

var published = map[string]generated{
	"Metrics": {otelstef.NewMetricsWriter, otelstef.NewMetricsReader},
	"Spans":   {otelstef.NewSpansWriter, otelstef.NewSpansReader},
}

func (g generated) write(m model, options pkg.WriterOptions, records []value) []byte {
	out := &pkg.MemChunkWriter{}
	writer := invoke(reflect.ValueOf(g.newWriter), out, options)
	for _, record := range records {
		store(m.root, writer.Elem().FieldByName("Record").Addr(), record)
		call(writer, "Write")
	}
	call(writer, "Flush")
	return out.Bytes()
}

func (g generated) read(m model, stream []byte) (records []value) {
	reader := invoke(reflect.ValueOf(g.newReader), bytes.NewBuffer(stream))
	for {
		err := reader.Interface().(interface{ Read(pkg.ReadOptions) error }).Read(pkg.ReadOptions{})
		if errors.Is(err, io.EOF) {
			return records
		}
		fatal.Check(err)
		records = append(records, load(m.root, reader.Elem().FieldByName("Record").Addr()))
	}
}

// invoke converts the arguments to the function's types, and gives its first result.
func invoke(function reflect.Value, arguments ...any) (first reflect.Value) {
	var converted []reflect.Value
	for i, argument := range arguments {
		converted = append(converted, reflect.ValueOf(argument).Convert(function.Type().In(i)))
	}
	for i, result := range function.Call(converted) {
		if err, failed := result.Interface().(error); failed {
			fatal.Check(err)
		}
		if i == 0 {
			first = result
		}
	}
	return first
}

func call(receiver reflect.Value, method string, arguments ...any) reflect.Value {
	return invoke(receiver.MethodByName(method), arguments...)
}

func native(t *schema.FieldType, v value) any {
	switch t.Primitive.Type {
	case schema.PrimitiveTypeBool:
		return v.bits != 0
	case schema.PrimitiveTypeInt64, schema.PrimitiveTypeUint64:
		return v.bits
	case schema.PrimitiveTypeFloat64:
		return math.Float64frombits(v.bits)
	default:
		return v.text
	}
}

func store(t *schema.FieldType, target reflect.Value, v value) {
	set := func(name string, t *schema.FieldType, v value, index ...any) {
		if t.Primitive != nil {
			call(target, "Set"+name, append(index, native(t, v))...)
		} else {
			store(t, call(target, name, index...), v)
		}
	}
	switch {
	case t.Array != nil && itemType(t, 0).Primitive != nil:
		from := target.MethodByName("CopyFromSlice").Type().In(0)
		elements := reflect.MakeSlice(from, len(v.items), len(v.items))
		for i, item := range v.items {
			elements.Index(i).Set(reflect.ValueOf(native(itemType(t, i), item)))
		}
		call(target, "CopyFromSlice", elements.Interface())
	case t.Array != nil:
		call(target, "EnsureLen", len(v.items))
		for i, item := range v.items {
			set("At", itemType(t, i), item, i)
		}
	case t.MultimapDef != nil:
		call(target, "EnsureLen", len(v.items)/2)
		for i, item := range v.items {
			set([]string{"Key", "Value"}[i%2], itemType(t, i), item, i/2)
		}
	case t.StructDef.OneOf:
		call(target, "SetType", v.bits)
		if v.bits != 0 {
			field := t.StructDef.Fields[v.bits-1]
			set(field.Name, &field.FieldType, v.item(0))
		}
	default:
		for i, field := range t.StructDef.Fields {
			if field.Optional && !v.item(i).present {
				call(target, "Unset"+field.Name)
			} else {
				set(field.Name, &field.FieldType, v.item(i))
			}
		}
	}
}

func load(t *schema.FieldType, source reflect.Value) (v value) {
	switch {
	case t.Primitive != nil:
		return loadPrimitive(source)
	case t.StructDef == nil:
		getters := []string{"At"}
		if t.MultimapDef != nil {
			getters = []string{"Key", "Value"}
		}
		for i := range int(call(source, "Len").Int()) {
			for j, getter := range getters {
				v.items = append(v.items, load(itemType(t, j), call(source, getter, i)))
			}
		}
	case t.StructDef.OneOf:
		if v.bits = call(source, "Type").Uint(); v.bits != 0 {
			field := t.StructDef.Fields[v.bits-1]
			v.items = []value{load(&field.FieldType, call(source, field.Name))}
		}
	default:
		for _, field := range t.StructDef.Fields {
			item := load(&field.FieldType, call(source, field.Name))
			item.present = field.Optional && call(source, "Has"+field.Name).Bool()
			v.items = append(v.items, item)
		}
	}
	return v
}

func loadPrimitive(source reflect.Value) (v value) {
	switch {
	case source.CanInt():
		v.bits = uint64(source.Int())
	case source.CanUint():
		v.bits = source.Uint()
	case source.CanFloat():
		v.bits = math.Float64bits(source.Float())
	case source.Kind() == reflect.String:
		v.text = source.String()
	case source.Bool():
		v.bits = 1
	}
	return v
}
