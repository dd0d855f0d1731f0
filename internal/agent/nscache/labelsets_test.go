package nscache

import (
	"fmt"
	"maps"
	"reflect"
	"testing"
)

func TestEqualLabelsShareOneMapUpToTheLimit(t *testing.T) {
	var sets labelSets
	for i := range maxLabelSets + 5 {
		labels := map[string]string{"team": fmt.Sprint(i)}
		first, second := sets.share(maps.Clone(labels)), sets.share(maps.Clone(labels))
		if !maps.Equal(first, labels) || !maps.Equal(second, labels) {
			t.Fatalf("%v became %v and %v", labels, first, second)
		}
		if shared := reflect.ValueOf(first).Pointer() == reflect.ValueOf(second).Pointer(); shared != (i < maxLabelSets) {
			t.Errorf("set %d is shared: %v", i, shared)
		}
	}
}
