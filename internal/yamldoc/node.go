package yamldoc

import (
	"iter"
	"regexp"
	"slices"

	"go.yaml.in/yaml/v3"
)

// The functions that read take a nil node, or one of another kind, as empty.

// IsNull reports whether the node is absent or null.
func IsNull(node *yaml.Node) bool {
	return node == nil || node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null"
}

// IsMap reports whether the node is a map.
func IsMap(node *yaml.Node) bool { return node != nil && node.Kind == yaml.MappingNode }

// Entries yields a map's keys and values in order.
func Entries(m *yaml.Node) iter.Seq2[*yaml.Node, *yaml.Node] {
	return func(yield func(key, value *yaml.Node) bool) {
		for i := 0; IsMap(m) && i+1 < len(m.Content); i += 2 {
			if !yield(m.Content[i], m.Content[i+1]) {
				return
			}
		}
	}
}

// Items returns a list's items.
func Items(list *yaml.Node) []*yaml.Node {
	if list == nil || list.Kind != yaml.SequenceNode {
		return nil
	}
	return list.Content
}

func keyIndex(m *yaml.Node, key string) int {
	for i := 0; IsMap(m) && i+1 < len(m.Content); i += 2 {
		if m.Content[i].Value == key {
			return i
		}
	}
	return -1
}

// Get follows keys down through maps. It returns nil if one is missing.
func Get(node *yaml.Node, keys ...string) *yaml.Node {
	for _, key := range keys {
		i := keyIndex(node, key)
		if i < 0 {
			return nil
		}
		node = node.Content[i+1]
	}
	return node
}

// Text returns the scalar under keys as it was written, or "".
func Text(node *yaml.Node, keys ...string) string {
	node = Get(node, keys...)
	if IsNull(node) {
		return ""
	}
	return node.Value
}

// Bool reads a scalar as Kubernetes and Helm do, for which yes and on are true as well.
func Bool(node *yaml.Node) (value, ok bool) {
	switch Text(node) {
	case "true", "True", "TRUE", "yes", "Yes", "YES", "y", "Y", "on", "On", "ON":
		return true, true
	case "false", "False", "FALSE", "no", "No", "NO", "n", "N", "off", "Off", "OFF":
		return false, true
	}
	return false, false
}

// Set puts value under key in the map m: in its old place, or else last.
func Set(m *yaml.Node, key string, value *yaml.Node) {
	if i := keyIndex(m, key); i >= 0 {
		m.Content[i+1] = value
		return
	}
	name := String(key)
	name.Line = value.Line
	m.Content = append(m.Content, name, value)
}

// Ensure follows keys down from the map m, putting a map wherever there is none, and returns the last.
func Ensure(m *yaml.Node, keys ...string) *yaml.Node {
	for _, key := range keys {
		if !IsMap(Get(m, key)) {
			Set(m, key, Map())
		}
		m = Get(m, key)
	}
	return m
}

// Remove takes key out of the map m and returns its value, or nil.
func Remove(m *yaml.Node, key string) *yaml.Node {
	i := keyIndex(m, key)
	if i < 0 {
		return nil
	}
	value := m.Content[i+1]
	m.Content = slices.Delete(m.Content, i, i+2)
	return value
}

// Map returns an empty map.
func Map() *yaml.Node { return &yaml.Node{Kind: yaml.MappingNode} }

// List returns a list of the items.
func List(items ...*yaml.Node) *yaml.Node {
	return &yaml.Node{Kind: yaml.SequenceNode, Content: items}
}

var plainWord = regexp.MustCompile(`^-{0,2}[A-Za-z/][\w./=-]*$`)

// String returns a scalar that every YAML reader takes as the string s.
func String(s string) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode, Value: s}
	if _, isBool := Bool(node); isBool || !plainWord.MatchString(s) || node.ShortTag() != "!!str" {
		node.Style = yaml.DoubleQuotedStyle
	}
	node.Tag = "!!str"
	return node
}
