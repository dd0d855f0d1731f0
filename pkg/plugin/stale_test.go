package plugin

import (
	"net/http"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

// freezeCache waits until the agent has cached the pods that exist, and keeps every later change from it.
func (n *crio) freezeCache() {
	n.t.Helper()
	marker := n.create()
	n.Eventually("the agent has cached every pod", func() bool {
		before, client := n.lookups(marker), agentapi.NewClient(n.Path("run"))
		defer client.Close()
		_, err := client.Pod(agentapi.PodRef{Namespace: n.Name, Name: marker.pod.Name, UID: string(marker.pod.UID)})
		return err == nil && n.lookups(marker) == before
	})
	n.hang(func(r *http.Request) bool {
		return testkube.IsWatch(r.URL.Query()) || strings.HasSuffix(r.URL.Path, "/pods")
	})
	n.api.CutWatches()
}

func TestTheNewerOfTheCachedPodAndTheRuntimesAnnotationsWins(t *testing.T) {
	n := newCRIO(t).start()
	const remove, add = `"annotations":{%q:null}`, `"annotations":{%q:"false"}`
	var (
		optOutRemoved    = n.create(annotated(sidecar.Inject, "false"))
		optOutAdded      = n.create()
		exclusionRemoved = n.create(annotated(sidecar.ExcludeOutboundPorts, "80"))
		labelRemoved     = n.create(labelled(sidecar.Inject, "false"))
		behindMultus     = n.create(annotated(sidecar.InterceptionMode, "NONE"))
		stillLabelled    = n.create(labelled(sidecar.Inject, "false"))
		unchanged        = n.create(annotated(sidecar.ExcludeOutboundPorts, "3306"))
		// The agent sees these two edits, and the kubelet does not.
		removedUnseen = n.create(annotated(sidecar.Inject, "false"))
		addedUnseen   = n.create()
	)
	n.edit(removedUnseen, remove, sidecar.Inject)
	n.edit(addedUnseen, add, sidecar.Inject)
	n.freezeCache()
	n.edit(optOutRemoved, remove, sidecar.Inject)
	n.edit(optOutAdded, add, sidecar.Inject)
	n.edit(exclusionRemoved, remove, sidecar.ExcludeOutboundPorts)
	n.edit(labelRemoved, `"labels":{%q:null}`, sidecar.Inject)
	n.edit(behindMultus, remove, sidecar.InterceptionMode)
	for _, s := range []*sandbox{optOutRemoved, optOutAdded, exclusionRemoved} {
		s.kubeletSees()
	}
	behindMultus.sent = nil

	for s, captured := range map[*sandbox]bool{
		optOutRemoved: true, exclusionRemoved: true, labelRemoved: true, behindMultus: true, removedUnseen: true, unchanged: true,
		optOutAdded: false, addedUnseen: false,
	} {
		t.Logf("pod %s", s.pod.Name)
		n.setUp(s).WantCaptured(captured)
	}
	if got := n.lookups(unchanged); got != 0 {
		t.Errorf("a pod that was not edited cost %d requests", got)
	}

	// An opt-out that cannot be confirmed is still obeyed, since nothing speaks against it.
	n.hang(func(*http.Request) bool { return true })
	n.setUp(stillLabelled).WantCaptured(false)
}

func TestAPodWaitsWhileItsNewerAnnotationsCannotBeTold(t *testing.T) {
	r := newRuntime(t, nil)
	r.startAgent("")
	r.useToken("expired")
	r.config["pod_lookup_timeout"] = "300ms"
	r.sendAnnotations(map[string]string{sidecar.Status: "{}", sidecar.Inject: "false"})
	r.wantRefused("ADD", types.ErrTryAgainLater, "which of two versions of its annotations is the newer")
	r.WantCaptured(false)
}

func TestAStatusThatListsIstioInitIsBelievedOnlyWithoutTheAgent(t *testing.T) {
	n := newCRIO(t).start()
	n.setUp(n.create(listsInit)).WantCaptured(true)
	n.setUp(n.create(hasInit)).WantCaptured(false)

	n.agent.Stop()
	n.hang(func(*http.Request) bool { return true })
	for _, s := range []*sandbox{n.create(hasInit), n.create(plain)} {
		n.setUp(s).WantCaptured(false)
		if got := n.lookups(s); got != 0 {
			t.Errorf("%s cost %d requests", s.pod.Name, got)
		}
	}
}
