package main

import (
	"encoding/base64"
	"math"
	"reflect"
	"strconv"
	"unicode/utf8"

	"github.com/splunk/stef/go/pkg/schema"
)

// A value of any type, never changed once made. The zero value is what a reader starts from.
type value struct {
	bits    uint64  // A number, a bool, or the tag of a oneof.
	text    string  // A string or bytes.
	items   []value // Fields, elements, keys and values in turn, or the choice of a oneof.
	present bool    // Of an optional field.
}

func (v value) item(i int) value {
	if i < len(v.items) {
		return v.items[i]
	}
	return value{}
}

func (v value) equal(other value) bool { return reflect.DeepEqual(v, other) }

// itemType is the type of an array's or a multimap's item.
func itemType(t *schema.FieldType, i int) *schema.FieldType {
	switch {
	case t.Array != nil:
		return &t.Array.ElemType
	case i%2 == 0:
		return &t.MultimapDef.Key.Type
	default:
		return &t.MultimapDef.Value.Type
	}
}

// A model is a schema and one of its roots.
type model struct {
	*schema.Schema
	root *schema.FieldType
}

// json gives the value in the form that the broker stores.
func (m model) json(t *schema.FieldType, v value) any {
	switch {
	case t.Primitive != nil:
		return m.primitiveJSON(t, v)
	case t.StructDef == nil:
		items := []any{}
		for i, item := range v.items {
			items = append(items, m.json(itemType(t, i), item))
		}
		if t.Array != nil {
			return items
		}
		pairs := []any{}
		for i := 0; i < len(items); i += 2 {
			pairs = append(pairs, items[i:i+2])
		}
		return pairs
	case !t.StructDef.OneOf:
		fields := map[string]any{}
		for i, field := range t.StructDef.Fields {
			if !field.Optional || v.item(i).present {
				fields[field.Name] = m.json(&field.FieldType, v.item(i))
			}
		}
		return fields
	case v.bits == 0:
		return nil
	default:
		field := t.StructDef.Fields[v.bits-1]
		return map[string]any{field.Name: m.json(&field.FieldType, v.item(0))}
	}
}

func (m model) primitiveJSON(t *schema.FieldType, v value) any {
	if t.Enum != "" {
		for _, field := range m.Enums[t.Enum].Fields {
			if field.Value == v.bits {
				return field.Name
			}
		}
	}
	switch t.Primitive.Type {
	case schema.PrimitiveTypeInt64:
		return int64(v.bits)
	case schema.PrimitiveTypeUint64:
		return v.bits
	case schema.PrimitiveTypeBool:
		return v.bits != 0
	case schema.PrimitiveTypeFloat64:
		return float(math.Float64frombits(v.bits))
	case schema.PrimitiveTypeString:
		if utf8.ValidString(v.text) {
			return v.text
		}
		return map[string]any{"base64": []byte(v.text)}
	default:
		return base64.StdEncoding.EncodeToString([]byte(v.text))
	}
}

// A float always has an exponent in JSON, so that no parser takes it for an integer.
type float float64

func (f float) MarshalJSON() ([]byte, error) {
	switch x := float64(f); {
	case math.IsNaN(x):
		return []byte(`"NaN"`), nil
	case math.IsInf(x, 1):
		return []byte(`"Infinity"`), nil
	case math.IsInf(x, -1):
		return []byte(`"-Infinity"`), nil
	default:
		return strconv.AppendFloat(nil, x, 'e', -1, 64), nil
	}
}
