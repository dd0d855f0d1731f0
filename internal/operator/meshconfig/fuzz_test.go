package meshconfig

import (
	"encoding/json"
	"reflect"
	"slices"
	"testing"

	meshapi "istio.io/api/mesh/v1alpha1"
)

// FuzzParse checks that whatever istiod's own parser refuses is reported, and that the configuration is left as it was.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		`{"accessLogFile":"/dev/stdout","connectTimeout":"10s","trustDomain":"cluster.local","outboundTrafficPolicy":{"mode":"REGISTRY_ONLY"}}`,
		`{"defaultConfig":{"discoveryAddress":"istiod.istio-system.svc:15012","proxyMetadata":{"A":"b"},"concurrency":2,"tracing":{"zipkin":{"address":"$(HOST_IP):9411"}}}}`,
		`{"localityLbSetting":{"distribute":[{"from":"a/*","to":{"a/b/*":80,"c":20}}]},"serviceSettings":[{"hosts":["*.svc"]}]}`,
		`{"extensionProviders":[{"name":"a","envoyExtAuthzHttp":{"service":"a.b","port":"80"}},null],"proxyListenPort":"x","root_namespace":1}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var tree, original map[string]any
		if json.Unmarshal(data, &tree) != nil || json.Unmarshal(data, &original) != nil || tree == nil {
			return
		}
		_, findings := Parse(tree)
		if !reflect.DeepEqual(tree, original) {
			t.Errorf("%v was changed to %v", original, tree)
		}
		// The chart always writes these, so istiod never reads their other spellings.
		for _, key := range chartKeys {
			if _, set := tree[key]; !set {
				tree[key] = nil
			}
		}
		text, err := json.Marshal(tree)
		if err != nil {
			t.Fatal(err)
		}
		if err := new(meshapi.MeshConfig).UnmarshalJSON(text); err != nil && !slices.ContainsFunc(findings, func(f Finding) bool { return f.Fatal }) {
			t.Errorf("istiod would discard %s (%v), and the findings are %v", text, err, findings)
		}
	})
}
