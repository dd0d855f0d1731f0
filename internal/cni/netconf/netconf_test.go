package netconf

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestEveryStoredShapeOpens(t *testing.T) {
	for name, tc := range map[string]struct {
		json string
		want Entry
	}{
		"ours": {
			`{"type":"istio-cni","plugin_log_level":"warn","cni_agent_run_dir":"/run/x","exclude_namespaces":["a"],
			  "pod_namespace":"istio-system","native_nftables":false,"backend":"nftables","pod_lookup_timeout":"3s"}`,
			Entry{Type: Type, LogLevel: "warn", RunDir: "/run/x", ExcludeNamespaces: []string{"a"}, PodNamespace: "istio-system",
				Backend: "nftables", LookupTimeout: "3s", Kubeconfig: "/run/x/istio-cni-kubeconfig"},
		},
		"Istio since 1.24": {
			`{"type":"istio-cni","ipam":{},"dns":{},"enablement_selectors":[{"podSelector":{}}],"exclude_namespaces":null,"native_nftables":true}`,
			Entry{Type: Type, LogLevel: "info", RunDir: DefaultRunDir, NativeNftables: true, Kubeconfig: DefaultRunDir + "/istio-cni-kubeconfig"},
		},
		"Istio 1.22": {
			`{"type":"istio-cni","log_level":"debug","log_uds_address":"/run/old/log.sock","ambient_enabled":true,
			  "kubernetes":{"kubeconfig":"/etc/cni/net.d/ZZZ","cni_bin_dir":"/opt/cni/bin","exclude_namespaces":[" kube-system"]}}`,
			Entry{Type: Type, LogLevel: "debug", RunDir: "/run/old", AmbientEnabled: true, ExcludeNamespaces: []string{"kube-system"}, Kubeconfig: "/etc/cni/net.d/ZZZ"},
		},
	} {
		got, err := Parse([]byte(tc.json))
		if diff := cmp.Diff(tc.want, got); err != nil || diff != "" {
			t.Errorf("%s: %v\n%s", name, err, diff)
		}
	}
}
