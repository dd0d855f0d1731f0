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
)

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
