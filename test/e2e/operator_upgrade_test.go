//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// identities returns the UID of every object in the cluster, of every kind, so that it does not depend
// on the labels by which the operator finds its own. It leaves out what Kubernetes itself replaces.
func identities(t *testing.T, n *testnode.Node) map[string]types.UID {
	t.Helper()
	kinds := slices.DeleteFunc(strings.Fields(n.Kubectl(t, "api-resources", "--verbs=list,delete", "-o", "name")), func(kind string) bool {
		resource, _, _ := strings.Cut(kind, ".")
		return slices.Contains([]string{"events", "endpoints", "ipaddresses", "controllerrevisions"}, resource)
	})
	var list metav1.PartialObjectMetadataList
	if err := json.Unmarshal([]byte(n.Kubectl(t, "get", "--all-namespaces", "-o", "json", strings.Join(kinds, ","))), &list); err != nil {
		t.Fatal(err)
	}
	uids := map[string]types.UID{}
	for _, object := range list.Items {
		if metav1.GetControllerOf(&object) == nil && object.DeletionTimestamp == nil {
			uids[object.Kind+" "+object.Namespace+"/"+object.Name] = object.UID
		}
	}
	return uids
}

// rememberObjects returns a check that no object has since been deleted, or deleted and made again.
func rememberObjects(t *testing.T, n *testnode.Node) (expectSame func()) {
	t.Helper()
	before := identities(t, n)
	for _, object := range []string{"DaemonSet istio-system/istio-cni-node", "ClusterRole /istio-cni", "ResourceQuota istio-system/istio-cni-resource-quota"} {
		if before[object] == "" {
			t.Fatalf("%s is not among the cluster's objects: %v", object, before)
		}
	}
	return func() {
		t.Helper()
		after := identities(t, n)
		for object, uid := range before {
			if after[object] == "" {
				t.Errorf("%s was pruned", object)
			} else if after[object] != uid {
				t.Errorf("%s was recreated", object)
			}
		}
	}
}

// useRelease points the resource at the release's image, and returns the line that does so. It also asks
// for the chart's optional objects, which pruning could lose too.
func (r *operatorRun) useRelease(hub, backend string) (hubLine string) {
	hubLine = "      hub: " + hub + "\n"
	r.change("      excludeNamespaces:", hubLine+"      backend: "+backend+"\n      resourceQuotas: {enabled: true}\n      excludeNamespaces:")
	r.change("    global:\n", "    global:\n      networkPolicy: {enabled: true}\n")
	return hubLine
}

func TestOperatorUpgradesTheLastReleasesInstallInPlace(t *testing.T) {
	r := newOperatorRun(t)
	n := r.n
	artifacts, release, tree := loadBothBuilds(t, n)
	running := &residents{n: n}

	// The upgrade through Helm uses iptables, so this one covers the other backend.
	hubLine := r.useRelease(artifacts.Hub, "nftables")
	n.Run(t, release.program("istio-operator"), "install", "-y", "-f", r.file)
	running.add(t, release.expectOnNode(t, n), "before-upgrade")
	expectSameObjects, expectEntryThroughout := rememberObjects(t, n), watchEntry(t, n)

	r.change(hubLine, "")
	r.operator("upgrade", "-y", "-f", r.file)
	agent := tree.expectOnNode(t, n)
	expectSameObjects()
	expectEntryThroughout()
	running.add(t, agent, "after-upgrade")
	running.expectAcceptedBy(t, agent)
	running.expectUndisturbed(t)

	// The working tree can remove only what it knows to be its own.
	r.operator("uninstall", "-y", "-f", r.file)
	r.expectClean()
}

// controller waits until there is one pod of the controller and it is ready.
func (r *operatorRun) controller() (pod *corev1.Pod) {
	r.Helper()
	testnode.Eventually(r, "one pod of the controller", func() error {
		pods, err := r.n.Client.CoreV1().Pods("istio-operator").List(r.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		if len(pods.Items) != 1 {
			return fmt.Errorf("there are %d", len(pods.Items))
		}
		pod = &pods.Items[0]
		return nil
	})
	return r.n.WaitReady(r, pod)
}

func TestControllerUpgradesTheLastReleasesInstallInPlace(t *testing.T) {
	r := newOperatorRun(t)
	n := r.n
	artifacts, release, tree := loadBothBuilds(t, n)
	n.LoadArchive(t, artifacts.ImageArchive("operator"))
	n.LoadOperatorImage(t)
	running := &residents{n: n}

	hubLine := r.useRelease(artifacts.Hub, "auto")
	n.Run(t, release.program("istio-operator"), "operator", "init", "--hub", artifacts.Hub)
	release.expectRuns(t, n, r.controller(), "istio-operator")
	n.Kubectl(t, "apply", "-f", r.file)
	r.awaitStatus("HEALTHY", "")
	running.add(t, release.expectOnNode(t, n), "before-upgrade")
	expectSameObjects, expectEntryThroughout := rememberObjects(t, n), watchEntry(t, n)

	r.operator("operator", "init")
	tree.expectRuns(t, n, r.controller(), "istio-operator")
	r.change(hubLine, "")
	n.Kubectl(t, "apply", "-f", r.file)
	r.awaitStatus("HEALTHY", "")
	running.expectAcceptedBy(t, tree.expectOnNode(t, n))
	expectSameObjects()
	expectEntryThroughout()
	running.expectUndisturbed(t)

	// The release's controller set the finalizer that the working tree's must now honour.
	n.Kubectl(t, "delete", "-n", testnode.Namespace, "iop/mesh", "--timeout=3m")
	r.expectClean()
	r.operator("operator", "remove", "--purge", "-y")
}
