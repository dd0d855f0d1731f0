// Package schema describes what a tree may hold, from a Go type or a chart's JSON schema, and reads YAML
// by that description: text takes the type of its field, and each mistake is reported with its line.
package schema

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/mesh-capture/istio-cni/internal/operator/treepath"
)

// Type is a JSON type, by its name in JSON Schema.
type Type string

// The types. Null is allowed everywhere.
const (
	String  Type = "string"
	Integer Type = "integer"
	Number  Type = "number"
	Boolean Type = "boolean"
	Object  Type = "object"
	Array   Type = "array"
)

// Shape is what one node may be. A nil Shape allows anything.
type Shape struct {
	// Types are tried in order on a scalar.
	Types []Type
	// Enum, if set, lists the allowed strings.
	Enum []string
	// Check, if set, judges a scalar's text.
	Check func(text string) error

	// Fields are an object's known keys. Rest describes any other, unless the object is Closed.
	Fields map[string]*Shape
	Rest   *Shape
	Closed bool
	// Watched makes an open object refuse a key that is a slip of the finger from one of its Fields.
	Watched bool

	Items *Shape
}

// Of returns the shape of a scalar of these types.
func Of(types ...Type) *Shape { return &Shape{Types: types} }

// Is reports whether the shape's first choice is t.
func (s *Shape) Is(t Type) bool { return s != nil && len(s.Types) > 0 && s.Types[0] == t }

// Open returns the shape of the object under the keys, adding open objects where there are none.
func (s *Shape) Open(keys ...string) *Shape {
	for _, key := range keys {
		if s.Fields[key] == nil {
			s.Fields[key] = &Shape{Types: []Type{Object}, Fields: map[string]*Shape{}}
		}
		s = s.Fields[key]
	}
	return s
}

// At returns the shape at the path. If a step cannot exist, it returns the path up to that step and why.
func (s *Shape) At(path treepath.Path) (*Shape, treepath.Path, error) {
	for i, step := range path {
		key, isKey := step.(treepath.Key)
		var err error
		switch {
		case s == nil || len(s.Types) == 0:
			return nil, nil, nil
		case isKey && s.allows(Object):
			s, err = s.field(string(key))
		case !isKey && s.allows(Array):
			s = s.Items
		case s.allows(Array):
			err = fmt.Errorf("%s is a list; select an item, like [0] or [name:x]", path[:i])
		case s.allows(Object):
			err = fmt.Errorf("%s is a map, not a list", path[:i])
		default:
			err = fmt.Errorf(`%s is %s and has nothing under it; write \. for a dot inside a key`, path[:i], s.wanted())
		}
		if err != nil {
			return nil, path[:i+1], err
		}
	}
	return s, nil, nil
}

// FromType returns the shape of the JSON form of value's type. A type with a method Shape() any has the
// shape of what that returns.
func FromType(value any) *Shape { return fromType(reflect.TypeOf(value), map[reflect.Type]*Shape{}) }

func fromType(t reflect.Type, open map[reflect.Type]*Shape) *Shape {
	if t.Kind() == reflect.Pointer {
		return fromType(t.Elem(), open)
	}
	switch value := reflect.New(t).Interface().(type) {
	case interface{ Shape() any }:
		return fromType(reflect.TypeOf(value.Shape()), open)
	case *intstr.IntOrString:
		return Of(Integer, String)
	case *resource.Quantity:
		return &Shape{Types: []Type{String}, Check: CheckQuantity}
	case *corev1.PullPolicy:
		return &Shape{Types: []Type{String}, Enum: []string{"", "Always", "IfNotPresent", "Never"}}
	case *corev1.TaintEffect:
		return &Shape{Types: []Type{String}, Enum: []string{"", "NoSchedule", "PreferNoSchedule", "NoExecute"}}
	case *corev1.Protocol:
		return &Shape{Types: []Type{String}, Enum: []string{"", "TCP", "UDP", "SCTP"}}
	case *[]byte:
		return Of(String)
	case json.Unmarshaler:
		return nil
	}
	switch t.Kind() {
	case reflect.String:
		return Of(String)
	case reflect.Bool:
		return Of(Boolean)
	case reflect.Int32:
		return &Shape{Types: []Type{Integer}, Check: checkInt32}
	case reflect.Int, reflect.Int64:
		return Of(Integer)
	case reflect.Slice:
		return &Shape{Types: []Type{Array}, Items: fromType(t.Elem(), open)}
	case reflect.Map:
		return &Shape{Types: []Type{Object}, Fields: map[string]*Shape{}, Rest: fromType(t.Elem(), open)}
	case reflect.Struct:
		return fromStruct(t, open)
	}
	return nil
}

// fromStruct shares a shape only between a recursive type and itself, so callers may adjust one field's.
func fromStruct(t reflect.Type, open map[reflect.Type]*Shape) *Shape {
	if shape, recursive := open[t]; recursive {
		return shape
	}
	shape := &Shape{Types: []Type{Object}, Fields: map[string]*Shape{}, Closed: true}
	open[t] = shape
	defer delete(open, t)
	for field := range t.Fields() {
		switch name, _, _ := strings.Cut(field.Tag.Get("json"), ","); {
		case name == "" && field.Anonymous:
			for name, inner := range fromStruct(field.Type, open).Fields {
				shape.Fields[name] = inner
			}
		case name != "" && name != "-":
			shape.Fields[name] = fromType(field.Type, open)
		}
	}
	return shape
}

// CheckQuantity is the Check for an amount of CPU or memory.
func CheckQuantity(text string) error {
	// ParseQuantity works out the whole power, which takes minutes for a long exponent.
	if i := strings.LastIndexAny(text, "eE"); i < 0 || len(text)-i < 6 {
		if _, err := resource.ParseQuantity(text); err == nil {
			return nil
		}
	}
	return fmt.Errorf("%q is not a quantity; write it like 100m, 1 or 128Mi", text)
}

func checkInt32(text string) error {
	if n, _ := parseInteger(text); n != int64(int32(n)) {
		return errors.New(text + " is too large for this field")
	}
	return nil
}

// jsonSchema is the part of JSON Schema that gives names and types. A validator checks the rest.
type jsonSchema struct {
	Ref                  string `json:"$ref"`
	Type                 json.RawMessage
	Enum                 []any
	Properties           map[string]*jsonSchema
	AdditionalProperties json.RawMessage
	Items                *jsonSchema
	Defs                 map[string]*jsonSchema `json:"$defs"`
}

// FromJSONSchema returns the shape that a chart's values.schema.json describes. References must be to
// #/$defs and may not be recursive.
func FromJSONSchema(data []byte) (*Shape, error) {
	var root jsonSchema
	if err := json.Unmarshal(data, &root); err != nil {
		return nil, err
	}
	return root.shape(root.Defs)
}

func (j *jsonSchema) shape(defs map[string]*jsonSchema) (shape *Shape, err error) {
	if j == nil {
		return nil, nil
	}
	if j.Ref != "" {
		def, found := defs[strings.TrimPrefix(j.Ref, "#/$defs/")]
		if !found {
			return nil, fmt.Errorf("the schema does not define %s", j.Ref)
		}
		return def.shape(defs)
	}
	shape = &Shape{Fields: map[string]*Shape{}, Closed: string(j.AdditionalProperties) == "false"}
	var one Type
	if json.Unmarshal(j.Type, &one) == nil {
		shape.Types = []Type{one}
	} else if j.Type != nil {
		if err := json.Unmarshal(j.Type, &shape.Types); err != nil {
			return nil, err
		}
	}
	for _, choice := range j.Enum {
		if text, ok := choice.(string); ok {
			shape.Enum = append(shape.Enum, text)
		}
	}
	for name, property := range j.Properties {
		if shape.Fields[name], err = property.shape(defs); err != nil {
			return nil, err
		}
	}
	var rest jsonSchema
	if json.Unmarshal(j.AdditionalProperties, &rest) == nil {
		if shape.Rest, err = rest.shape(defs); err != nil {
			return nil, err
		}
	}
	shape.Items, err = j.Items.shape(defs)
	return shape, err
}
