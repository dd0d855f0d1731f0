package agent

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/agent/daemonset"
)

func TestOnlyIstiosAgentIsLeftWithoutOurCopyOfASingleFile(t *testing.T) {
	const single, ourCopy = "net.d/05-single.conf", "net.d/05-single-istio-cni.conflist"
	for _, tc := range []struct {
		image, log string
		wantCopy   bool
	}{
		{"a", "the plugin stays installed", true},
		{"mesh/install-cni:0.1.0", "handing over to an agent that may not know drop-ins", true},
		{"istio/install-cni:1.28.1", "handing over to Istio's agent", false},
	} {
		t.Run(tc.log, func(t *testing.T) {
			n := withDaemonSet(t)
			n.Write(single, `{"cniVersion":"1.0.0","name":"single","type":"ptp"}`)
			a := n.Start("--log_output_level=all:debug").WaitReady()
			a.WaitLog("watching DaemonSet")
			patch := `[{"op":"replace","path":"/spec/template/spec/containers/0/image","value":"` + tc.image + `"}]`
			_, err := n.Server.Client.AppsV1().DaemonSets(n.Name).Patch(t.Context(), daemonset.Name, types.JSONPatchType, []byte(patch), metav1.PatchOptions{})
			n.Must(err)
			a.Stop()
			if !strings.Contains(a.Log(), tc.log) {
				t.Errorf("the log lacks %q", tc.log)
			}
			if got := strings.Contains(n.Read(ourCopy), "generated-from"); got != tc.wantCopy {
				t.Errorf("our copy is there: %v, want %v", got, tc.wantCopy)
			}
		})
	}
}
