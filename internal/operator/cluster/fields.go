package cluster

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"
)

// A forced apply overwrites the fields that it names, and leaves those that only another manager
// wrote: an adopted DaemonSet would keep the old chart's variables and privileges. A takeover first
// records such fields as ours, so that the same apply drops them.
type takeover struct {
	// entries is the object's managedFields afterwards; nil if there is nothing to take.
	entries []metav1.ManagedFieldsEntry
	// foreign is what stays with other managers.
	foreign *fieldpath.Set
}

// isInstaller reports whether a manager wrote a whole earlier install, and not an edit to one.
func isInstaller(manager string) bool {
	return strings.Contains(strings.ToLower(manager), "helm") ||
		slices.Contains([]string{FieldManager, "istioctl", "kubectl-client-side-apply", "kubectl-create", "before-first-apply"}, manager)
}

// notEdits are the fields that others may add without it counting as an edit. Dropping the mark of
// `kubectl rollout restart` would restart every agent a second time.
var notEdits = fieldpath.NewSet(
	fieldpath.MakePathOrDie("metadata"),
	fieldpath.MakePathOrDie("status"),
	fieldpath.MakePathOrDie("spec", "template", "metadata", "annotations", "kubectl.kubernetes.io/restartedAt"),
)

// planTakeover takes the fields of earlier installers and, with edits, what anyone added since.
func planTakeover(live *unstructured.Unstructured, edits bool) (takeover, error) {
	// Clusters add their own secrets to service accounts, and would add them again.
	edits = edits && !isKind(live, serviceAccountKind)
	var kept []metav1.ManagedFieldsEntry
	ours, taken, foreign := fieldpath.NewSet(), fieldpath.NewSet(), fieldpath.NewSet()
	for _, entry := range live.GetManagedFields() {
		if entry.Subresource == "status" || entry.FieldsV1 == nil {
			kept = append(kept, entry)
			continue
		}
		fields := fieldpath.NewSet()
		if err := fields.FromJSON(bytes.NewReader(entry.FieldsV1.GetRawBytes())); err != nil {
			return takeover{}, fmt.Errorf("read the fields of manager %s: %w", entry.Manager, err)
		}
		switch {
		case entry.Manager == FieldManager && entry.Operation == metav1.ManagedFieldsOperationApply:
			ours = ours.Union(fields)
			continue
		case isInstaller(entry.Manager):
			taken = taken.Union(fields)
			continue
		case edits:
			added := fields.RecursiveDifference(notEdits)
			taken, fields = taken.Union(added), fields.Difference(added)
		}
		if !fields.Empty() {
			foreign = foreign.Union(fields)
			kept = append(kept, withFields(entry, fields))
		}
	}
	if taken.Empty() {
		return takeover{}, nil
	}
	return takeover{foreign: foreign, entries: append(kept, withFields(metav1.ManagedFieldsEntry{
		Manager: FieldManager, Operation: metav1.ManagedFieldsOperationApply,
		APIVersion: live.GetAPIVersion(), FieldsType: "FieldsV1", Time: new(metav1.Now()),
	}, ours.Union(taken)))}, nil
}

func withFields(entry metav1.ManagedFieldsEntry, fields *fieldpath.Set) metav1.ManagedFieldsEntry {
	text, _ := fields.ToJSON() // it was read from JSON
	entry.FieldsV1 = metav1.NewFieldsV1(string(text))
	return entry
}

// outcome is what applying wanted will leave after the takeover. A dry run cannot take over and
// apply in two steps, so it replaces the object with this.
func (t takeover) outcome(wanted, live *unstructured.Unstructured) *unstructured.Unstructured {
	result := wanted.DeepCopy()
	copyFields(result.Object, live.DeepCopy().Object, t.foreign)
	result.SetUID(live.GetUID())
	return result
}

// copyFields fills in the fields that to lacks. A list is copied whole or not at all.
func copyFields(to, from map[string]any, fields *fieldpath.Set) {
	for name, value := range from {
		element := fieldpath.PathElement{FieldName: &name}
		below, hasBelow := fields.Children.Get(element)
		inner, isMap := value.(map[string]any)
		if _, set := to[name]; !set && isMap && hasBelow {
			to[name] = map[string]any{}
		} else if !set && (hasBelow || fields.Members.Has(element)) {
			to[name] = value
		}
		if target, ok := to[name].(map[string]any); ok && isMap && hasBelow {
			copyFields(target, inner, below)
		}
	}
}
