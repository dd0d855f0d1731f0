package kube

import (
	"bytes"
	"encoding/json"
	"reflect"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// FuzzList checks that a list read item by item is the list read whole, and that none passes for whole when it is cut
// short: the agent would take the missing pods for deleted.
func FuzzList(f *testing.F) {
	f.Add([]byte(`{"kind":"PodList","metadata":{"resourceVersion":"7"},"items":[{"metadata":{"name":"a","labels":{"b":"]}"}}},{"metadata":{"name":"c"}}]}`), uint16(117))
	f.Add([]byte(`{"items":null,"metadata":{}}`), uint16(27))
	f.Fuzz(func(t *testing.T, data []byte, cut uint16) {
		type object = metav1.PartialObjectMetadata
		read := func(text []byte) (list metav1.PartialObjectMetadataList, err error) {
			list.ListMeta, err = decodeList(bytes.NewReader(text), func(item *object) { list.Items = append(list.Items, *item) })
			return list, err
		}
		_, _ = read(data) // it may be anything

		// The API server writes each key once, and in one spelling.
		var sent, want metav1.PartialObjectMetadataList
		if json.Unmarshal(data, &sent) != nil {
			return
		}
		text, err := json.Marshal(sent)
		if err != nil || json.Unmarshal(text, &want) != nil {
			return
		}
		got, err := read(text)
		if err != nil || got.ResourceVersion != want.ResourceVersion || len(got.Items)+len(want.Items) > 0 && !reflect.DeepEqual(got.Items, want.Items) {
			t.Errorf("%s is read as %+v (%v)", text, got, err)
		}
		part := text[:int(cut)%len(text)]
		if _, err := read(part); err == nil {
			t.Errorf("%s passes for a whole list", part)
		}
	})
}
