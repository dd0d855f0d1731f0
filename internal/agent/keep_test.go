package agent

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
)

func TestTheFormFollowsTheNodesRuntime(t *testing.T) {
	t.Parallel()
	const dropIn = "net.d/primary/zz-istio-cni.conf"
	n := withDaemonSet(t)
	nodes := n.Server.Client.CoreV1().Nodes()
	node, err := nodes.Get(t.Context(), n.Name, metav1.GetOptions{})
	n.Must(err)
	setRuntime := func(runtime string) {
		node.Status.NodeInfo.ContainerRuntimeVersion = runtime
		node, err = nodes.UpdateStatus(t.Context(), node, metav1.UpdateOptions{})
		n.Must(err)
	}

	setRuntime("containerd://2.1.4")
	a := n.Start().WaitReady()
	wantForm := func(form string, inline bool) {
		t.Helper()
		a.WaitMetric(`istio_cni_install_form{form="`+form+`"}`, 1)
		a.WaitLog("form=" + form)
		if strings.Contains(n.Read(primaryFile), "istio-cni") != inline {
			t.Fatalf("in the form %s, the primary CNI's file is:\n%s", form, n.Read(primaryFile))
		}
	}
	wantForm("drop-in", false)
	if strings.Contains(a.Log(), "put the entry in") {
		t.Errorf("the primary CNI's file was edited on the way:\n%s", a.Log())
	}

	setRuntime("containerd://1.7.27")
	wantForm("inline", true)
	n.Eventually("the drop-in goes", func() bool { return n.Read(dropIn) == "" })

	// This release of CRI-O may read drop-ins, and a call shows that it does.
	setRuntime("cri-o://1.34.0")
	n.Eventually("there is a drop-in", func() bool { return n.Read(dropIn) != "" })
	wantForm("inline", true)
	plugin := agentapi.NewClient(n.Path("run"))
	defer plugin.Close()
	n.Must(plugin.Report(agentapi.Report{Result: agentapi.Skipped, Step: agentapi.StepArgs, DropIn: true}))
	wantForm("drop-in", false)

	setRuntime("docker://28.2.2")
	wantForm("inline", true)
}
