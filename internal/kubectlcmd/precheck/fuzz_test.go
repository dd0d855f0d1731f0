package precheck

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"errors"
	"reflect"
	"testing"
)

// FuzzHelmRelease checks that a release's values come out of its record as they went in, nulls too, and that a record
// which is cut short gives an error and never fewer values.
func FuzzHelmRelease(f *testing.F) {
	f.Add([]byte(`{"name":"istio-cni","version":3,"config":{"profile":"ambient","cni":{"excludeNamespaces":["a"],"tag":null}},"manifest":"---"}`), uint16(90))
	f.Add([]byte(`{"name":"istio-cni","config":null}`), uint16(0))
	f.Add([]byte(`{"config":[]}`), uint16(7))
	f.Fuzz(func(t *testing.T, release []byte, cut uint16) {
		_, _ = releaseValues(release) // a Secret may hold anything

		var packed bytes.Buffer
		writer := gzip.NewWriter(&packed)
		_, err := writer.Write(release)
		if err := errors.Join(err, writer.Close()); err != nil {
			t.Fatal(err)
		}
		record := base64.StdEncoding.AppendEncode(nil, packed.Bytes())
		got, err := releaseValues(record)
		if (got == nil) == (err == nil) {
			t.Fatalf("%s gives %v and %v", release, got, err)
		}
		var want struct{ Config values }
		if json.Unmarshal(release, &want) != nil {
			return
		}
		if err != nil || len(got)+len(want.Config) > 0 && !reflect.DeepEqual(got, want.Config) {
			t.Errorf("%s gives %v (%v)", release, got, err)
		}
		if part, err := releaseValues(record[:int(cut)%len(record)]); err == nil && !reflect.DeepEqual(part, got) {
			t.Errorf("part of the record of %s gives %v", release, part)
		}
	})
}

// FuzzAgentVariables checks that any text in a running agent's variable becomes one value of --set-json, and sets no other key.
func FuzzAgentVariables(f *testing.F) {
	for _, seed := range []string{"", "true", "kube-system, a", "- podSelector: {matchLabels: {a: b}}", `{"kubernetes":{"exclude_namespaces":["a"]}}`, `1,hub="x"`, ".inf"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, convert := range []func(string) string{asText, asList, asBool, fromYAML, excludedInTemplate} {
			flag := "key=" + convert(text)
			if set, err := (setFlags{json: []string{flag}}).over(nil); err != nil || len(set) != 1 {
				t.Errorf("%q becomes --set-json %s, which sets %v (%v)", text, flag, set, err)
			}
		}
	})
}
