package manifest

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/mesh-capture/istio-cni/internal/operator/treepath"
)

// filter matches objects by kind, namespace and name. A nil part matches anything.
type filter struct {
	parts [3]*regexp.Regexp
	// field, if set, narrows the filter to this path and what is under it.
	field treepath.Path
}

func parseFilter(text string, allowField bool) (filter, error) {
	var f filter
	parts := strings.SplitN(text, ":", 4)
	if len(parts) < 3 || len(parts) == 4 && !allowField {
		return f, fmt.Errorf("%q is not Kind:namespace:name; write it like DaemonSet:*:istio-cni-node", text)
	}
	for i, part := range parts[:3] {
		part = strings.TrimSpace(part)
		if part == "" || part == "*" {
			continue
		}
		var err error
		if f.parts[i], err = regexp.Compile("^(?:" + part + ")$"); err != nil {
			return f, fmt.Errorf("%q in %q is not a regular expression", part, text)
		}
	}
	if len(parts) == 4 {
		var err error
		if f.field, err = treepath.Parse(strings.NewReplacer(".[*]", ".*", "[*]", ".*").Replace(parts[3])); err != nil {
			return f, fmt.Errorf("%q: %w", text, err)
		}
	}
	return f, nil
}

func (f filter) matches(id [3]string) bool {
	for i, part := range f.parts {
		if part != nil && !part.MatchString(id[i]) {
			return false
		}
	}
	return true
}

// covers reports whether a change is at or under the filter's field. A * in a key stands for any text,
// and by itself for any item too.
func (f filter) covers(change Change) bool {
	if len(f.field) > len(change.Path) {
		return false
	}
	for i, step := range f.field {
		glob := strings.ReplaceAll(regexp.QuoteMeta(step.String()), `\*`, ".*")
		if matched, _ := regexp.MatchString("^"+glob+"$", change.Path[i].String()); !matched {
			return false
		}
	}
	return true
}

type rename struct {
	from filter
	to   []string
}

// Comparison says which objects and fields to compare.
type Comparison struct {
	selected, ignored []filter
	renames           []rename
}

// NewComparison parses three comma lists: of Kind:namespace:name filters to select, of the same with an
// optional :path to ignore, and of old->new renames for the first set of objects.
func NewComparison(selected, ignored, renames string) (*Comparison, error) {
	c := &Comparison{}
	for _, text := range items(selected) {
		f, err := parseFilter(text, false)
		if err != nil {
			return nil, fmt.Errorf("--select: %w", err)
		}
		c.selected = append(c.selected, f)
	}
	for _, text := range items(ignored) {
		f, err := parseFilter(text, true)
		if err != nil {
			return nil, fmt.Errorf("--ignore: %w", err)
		}
		c.ignored = append(c.ignored, f)
	}
	for _, text := range items(renames) {
		from, to, _ := strings.Cut(text, "->")
		f, err := parseFilter(from, false)
		if err != nil || strings.Count(to, ":") != 2 {
			return nil, fmt.Errorf("--rename: %q is not old->new; write it like Service:*:istio-pilot->::istiod", text)
		}
		c.renames = append(c.renames, rename{f, strings.Split(to, ":")})
	}
	return c, nil
}

func items(list string) []string {
	return slices.DeleteFunc(strings.Split(list, ","), func(item string) bool { return strings.TrimSpace(item) == "" })
}

// Difference is one object that differs. Old or New is nil if only the other side has it.
type Difference struct {
	ID       string
	Old, New *unstructured.Unstructured
	Changes  []Change
}

// Compare returns the objects that differ, in the order of their IDs.
func (c *Comparison) Compare(before, after []*unstructured.Unstructured) ([]Difference, error) {
	pairs := map[string]*Difference{}
	for side, objects := range [][]*unstructured.Unstructured{before, after} {
		for _, object := range objects {
			if side == 0 {
				object = c.renamed(object)
			}
			if !c.includes(object) {
				continue
			}
			id := ID(object)
			if pairs[id] == nil {
				pairs[id] = &Difference{ID: id}
			}
			slot := []**unstructured.Unstructured{&pairs[id].Old, &pairs[id].New}[side]
			if *slot != nil && len(Changes((*slot).Object, object.Object)) > 0 {
				return nil, fmt.Errorf("the %s manifest defines %s twice, differently; remove one, or leave it out with --ignore", []string{"first", "second"}[side], id)
			}
			*slot = object
		}
	}
	var found []Difference
	for _, id := range slices.Sorted(maps.Keys(pairs)) {
		d := *pairs[id]
		if d.Old != nil && d.New != nil {
			d.Changes = slices.DeleteFunc(Changes(d.Old.Object, d.New.Object), func(change Change) bool {
				return slices.ContainsFunc(c.ignored, func(f filter) bool { return f.matches(identity(d.New)) && f.covers(change) })
			})
			if len(d.Changes) == 0 {
				continue
			}
		}
		found = append(found, d)
	}
	return found, nil
}

func identity(object *unstructured.Unstructured) [3]string {
	return [3]string{object.GetKind(), object.GetNamespace(), object.GetName()}
}

func (c *Comparison) includes(object *unstructured.Unstructured) bool {
	id := identity(object)
	return (len(c.selected) == 0 || slices.ContainsFunc(c.selected, func(f filter) bool { return f.matches(id) })) &&
		!slices.ContainsFunc(c.ignored, func(f filter) bool { return f.field == nil && f.matches(id) })
}

func (c *Comparison) renamed(object *unstructured.Unstructured) *unstructured.Unstructured {
	for _, r := range c.renames {
		if !r.from.matches(identity(object)) {
			continue
		}
		object = object.DeepCopy()
		for i, set := range []func(string){object.SetKind, object.SetNamespace, object.SetName} {
			if part := strings.TrimSpace(r.to[i]); part != "" && part != "*" {
				set(part)
			}
		}
		break
	}
	return object
}
