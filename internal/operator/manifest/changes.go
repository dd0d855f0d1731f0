package manifest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/operator/treepath"
)

// Change is one field that differs. Old or New is nil where the field is absent.
type Change struct {
	Path     treepath.Path
	Old, New any
}

func (c Change) String() string {
	return fmt.Sprintf("%s: %s -> %s", c.Path, oneLine(c.Old), oneLine(c.New))
}

func oneLine(value any) string {
	if value == nil {
		return "(none)"
	}
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return fmt.Sprint(value)
	}
	return strings.TrimSpace(text.String())
}

// Changes returns the fields that differ between two objects. List items with names are paired by name,
// so that an added container or variable is one change. Paths are those of overlays.
func Changes(before, after map[string]any) []Change { return changes(nil, before, after) }

func changes(at treepath.Path, before, after any) []Change {
	oldMap, wasMap := before.(map[string]any)
	newMap, isMap := after.(map[string]any)
	oldList, wasList := before.([]any)
	newList, isList := after.([]any)
	var found []Change
	switch {
	// A map that appears is reported entry by entry, so that each can be ignored by its path.
	case wasMap && isMap, before == nil && len(newMap) > 0 && isField(at), after == nil && len(oldMap) > 0 && isField(at):
		keys := slices.AppendSeq(slices.Collect(maps.Keys(oldMap)), maps.Keys(newMap))
		slices.Sort(keys)
		for _, key := range slices.Compact(keys) {
			found = append(found, changes(at.Keys(key), oldMap[key], newMap[key])...)
		}
	case wasList && isList:
		return listChanges(at, oldList, newList)
	case oneLine(before) != oneLine(after):
		found = append(found, Change{at, before, after})
	}
	return found
}

func isField(at treepath.Path) bool {
	_, isKey := at[len(at)-1].(treepath.Key)
	return isKey
}

func listChanges(at treepath.Path, before, after []any) []Change {
	var found []Change
	oldNames, oldItems := byName(before)
	newNames, newItems := byName(after)
	if oldItems == nil || newItems == nil {
		if len(before) != len(after) {
			return []Change{{at, before, after}}
		}
		for i := range before {
			found = append(found, changes(at.With(treepath.Index(i)), before[i], after[i])...)
		}
		return found
	}
	var oldOrder, newOrder []string
	for _, name := range oldNames {
		found = append(found, changes(at.With(treepath.Match{Key: "name", Value: name}), oldItems[name], newItems[name])...)
		if newItems[name] != nil {
			oldOrder = append(oldOrder, name)
		}
	}
	for _, name := range newNames {
		if oldItems[name] == nil {
			found = append(found, Change{at.With(treepath.Match{Key: "name", Value: name}), nil, newItems[name]})
		} else {
			newOrder = append(newOrder, name)
		}
	}
	// Order matters to init containers, and to variables that refer to others.
	if !slices.Equal(oldOrder, newOrder) {
		found = append(found, Change{at, oldOrder, newOrder})
	}
	return found
}

// byName indexes a list whose items all have names of their own. Otherwise the map is nil.
func byName(list []any) ([]string, map[string]any) {
	var names []string
	items := map[string]any{}
	for _, item := range list {
		fields, _ := item.(map[string]any)
		name, _ := fields["name"].(string)
		if name == "" || items[name] != nil {
			return nil, nil
		}
		names, items[name] = append(names, name), item
	}
	return names, items
}
