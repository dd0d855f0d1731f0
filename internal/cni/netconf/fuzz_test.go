package netconf

import (
	"bytes"
	"encoding/json"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// FuzzParse checks that a block which has been read is written as one that reads the same, and that ambient mode
// never comes without selectors.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		`{"type":"istio-cni-dropin","drop_in_read_by":"containerd://2.1.4","backend":"nftables","pod_lookup_timeout":" 5s"}`,
		`{"type":"istio-cni","ambient_enabled":true,"enablement_selectors":[{"podSelector":{"matchExpressions":[{"key":"a","operator":"NotIn","values":["b"]}]}}]}`,
		`{"ambient_enabled":true,"enablement_selectors":null,"force_iptables_binary":"legacy","backstop":true}`,
		`{"ambient_enabled":false,"enablement_selectors":"anything"}`,
		`{"log_level":"debug","log_uds_address":"/run/x/log.sock","kubernetes":{"kubeconfig":"/k","exclude_namespaces":[" a"]}}`,
		`{"exclusions":{"allowed_levels":["pod"],"chart":{"mesh-capture/excludeOutboundPorts":"25"}}}`,
		`{"exclude_namespaces":1}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		entry, err := Parse(data)
		if err != nil {
			if _, advice := remedy.Split(err); advice == "" {
				t.Errorf("the error has no remedy: %v", err)
			}
			return
		}
		if entry.AmbientEnabled != (entry.EnablementSelectors != nil) {
			t.Errorf("ambient mode is on: %v, with the selectors %v", entry.AmbientEnabled, entry.EnablementSelectors)
		}
		if timeout, err := entry.Timeout(); err == nil && timeout <= 0 {
			t.Errorf("the timeout is %v", timeout)
		}
		written, err := json.Marshal(entry)
		if err != nil {
			t.Fatal(err)
		}
		back, err := Parse(written)
		if err != nil {
			t.Fatalf("%s cannot be read back: %v", written, err)
		}
		if again, err := json.Marshal(back); err != nil || !bytes.Equal(again, written) {
			t.Errorf("%s reads back as %s (%v)", written, again, err)
		}
	})
}
