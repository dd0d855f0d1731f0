package podcache

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/agent/kubeclient"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
	"github.com/mesh-capture/istio-cni/internal/testutil/testkube"
)

func TestMain(m *testing.M) { os.Exit(testkube.Main(m)) }

func newCache(t *testing.T) (*testagent.Node, *Cache) {
	n := testagent.NewNode(t, testkube.Shared(t))
	client := kubeclient.New(func() (kubeclient.Credential, error) {
		return kubeclient.Credential{Server: n.Server.URL, Token: n.Read("account/token"), CA: n.Server.CA}, nil
	})
	options := Options{Node: n.Name, Keys: Keys{Annotation: "note", Label: "flag"}}
	n.Eventually("the role is honoured", func() bool { _, err := List(t.Context(), client, options); return err == nil })
	return n, New(client, options, slog.New(slog.DiscardHandler))
}

func refOf(pod *corev1.Pod) agentapi.PodRef {
	return agentapi.PodRef{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}
}

func TestItKeepsOnlyItsNodesPodsAndOnlyWhatItNeeds(t *testing.T) {
	n, cache := newCache(t)
	elsewhere := n.MeshPod("elsewhere")
	elsewhere.Spec.NodeName = "another"
	n.Create(elsewhere)
	go cache.Run(t.Context())

	pod := n.MeshPod("here")
	pod.Annotations["note"], pod.Labels["flag"] = "bulk", "bulk"
	pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "BIG", Value: "bulk"}}
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: "web", UID: "1", Controller: new(true)}}
	pod.Status = testagent.Running()
	pod.Status.PodIPs = []corev1.PodIP{{IP: "198.51.100.7"}}
	n.Create(pod)
	var all []*Pod
	n.Eventually("the running pod is cached", func() bool { all, _ = cache.All(); return len(all) == 1 && len(all[0].Addrs) == 1 })
	if got := all[0]; !got.Marked || !got.Labelled || got.Workload != "ReplicaSet/web" || got.Starting || got.StatusAddedLater || strings.Contains(fmt.Sprint(*got), "bulk") {
		t.Errorf("got %+v", *got)
	}
	n.Must(n.Server.Client.CoreV1().Pods(n.Name).Delete(t.Context(), "here", metav1.DeleteOptions{}))
	n.Eventually("it is forgotten", func() bool { all, _ = cache.All(); return len(all) == 0 })
}

func TestGet(t *testing.T) {
	n, cache := newCache(t)
	pods := n.Server.Client.CoreV1().Pods(n.Name)
	first := n.Create(n.MeshPod("web-0"))
	watching, stop := context.WithCancel(t.Context())
	stopped := make(chan struct{})
	go func() { cache.Run(watching); close(stopped) }()
	<-cache.Changed()
	stop()
	<-stopped

	resume := n.Server.Pause(t)
	for _, ref := range []agentapi.PodRef{refOf(first), {Namespace: n.Name, Name: "web-0"}} {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		if _, err := cache.Get(ctx, ref); err != nil {
			t.Errorf("%+v during an outage: %v", ref, err)
		}
		cancel()
	}
	resume()

	n.Must(pods.Delete(t.Context(), "web-0", metav1.DeleteOptions{}))
	second := n.Create(n.MeshPod("web-0"))
	for _, ref := range []agentapi.PodRef{refOf(second), {Namespace: n.Name, Name: "web-0"}} {
		if got, err := cache.Get(t.Context(), ref); err != nil || got.Metadata.UID != string(second.UID) {
			t.Errorf("%+v with its predecessor cached: got %+v, %v", ref, got, err)
		}
	}
	for want, ref := range map[string]agentapi.PodRef{
		"it was replaced": {Namespace: n.Name, Name: "web-0", UID: "third"}, "not found": {Namespace: n.Name, Name: "none"}, "NAMESPACE/POD": {},
	} {
		if _, err := cache.Get(t.Context(), ref); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", ref, err, want)
		}
	}
}

func TestAStatusAnnotationThatWasAddedLaterIsNoticed(t *testing.T) {
	n, cache := newCache(t)
	pod := n.MeshPod("edited")
	pod.Annotations = nil
	pod = n.Create(pod)
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:"{}"}}}`, sidecar.Status)
	_, err := n.Server.Client.CoreV1().Pods(n.Name).Patch(t.Context(), pod.Name, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: "kubectl-annotate"})
	n.Must(err)
	if got, err := cache.Get(t.Context(), refOf(pod)); err != nil || !got.StatusAddedLater {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestStarting(t *testing.T) {
	const (
		done    = `{"name":"validate","state":{"terminated":{"exitCode":0}}}`
		running = `{"name":"validate","state":{"running":{}}}`
		proxy   = `{"name":"proxy","state":{"running":{}}}`
	)
	for name, tc := range map[string]struct {
		phase, init, app string
		want             bool
	}{
		"no status yet":                       {"Pending", "", "", true},
		"validating":                          {"Pending", running, `{"state":{"waiting":{}}}`, true},
		"validating again after a reboot":     {"Running", running, `{"state":{"terminated":{"exitCode":255}}}`, true},
		"running":                             {"Running", done + "," + proxy, `{"state":{"running":{}}}`, false},
		"one container runs, one is pulled":   {"Pending", done + "," + proxy, `{"state":{"running":{}}},{"state":{"waiting":{}}}`, false},
		"crashing beside a native sidecar":    {"Running", done + "," + proxy, `{"state":{"waiting":{}}}`, false},
		"running, its init status was pruned": {"Running", "", `{"state":{"running":{}}}`, false},
	} {
		var got decoded
		err := json.Unmarshal(fmt.Appendf(nil, `{"spec":{"initContainers":[{"name":"validate"},{"name":"proxy","restartPolicy":"Always"}]},
			"status":{"phase":%q,"initContainerStatuses":[%s],"containerStatuses":[%s]}}`, tc.phase, tc.init, tc.app), &got)
		if err != nil || got.Starting != tc.want {
			t.Errorf("%s: got %v, %v", name, got.Starting, err)
		}
	}
}
