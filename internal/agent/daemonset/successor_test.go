package daemonset

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/version"
)

const (
	ourChart = "deployments/charts/istio-cni"

	thisImage     = "example.com:5000/mesh/install-cni:0.2.0"
	laterImage    = "example.com:5000/mesh/install-cni:0.3.0"
	releasedImage = "example.com:5000/mesh/install-cni:0.1.0"
	istioImage    = "example.com/istio/install-cni:1.28.1-distroless"
	opaqueImage   = "example.com:5000/cni@sha256:00"
)

// renderTemplate returns the pod template of a chart's DaemonSet.
func renderTemplate(t *testing.T, chart string) corev1.PodTemplateSpec {
	t.Helper()
	helm := exec.Command(testenv.Program(t, "helm"), "template", chart, "--set", "image="+thisImage)
	helm.Dir, helm.Env = testenv.RepoRoot(t), []string{"HOME=" + t.TempDir(), "KUBECONFIG=" + os.DevNull}
	out, err := helm.Output()
	if err != nil {
		t.Fatalf("render %s: %v", chart, err)
	}
	for document := range strings.SplitSeq(string(out), "\n---\n") {
		var daemonSet appsv1.DaemonSet
		if yaml.Unmarshal([]byte(document), &daemonSet) == nil && daemonSet.Kind == "DaemonSet" {
			return daemonSet.Spec.Template
		}
	}
	t.Fatalf("%s has no DaemonSet", chart)
	return corev1.PodTemplateSpec{}
}

// istioChart is the fixture, unless ISTIO_MANIFESTS names the manifests folder of a release of Istio.
func istioChart() string {
	if manifests := os.Getenv("ISTIO_MANIFESTS"); manifests != "" {
		return filepath.Join(manifests, "charts", "istio-cni")
	}
	return "test/e2e/testdata/istio-chart"
}

func TestSuccessor(t *testing.T) {
	ours, istios := renderTemplate(t, ourChart), renderTemplate(t, istioChart())
	released, istiosOverOurs, oursWithIstiosVariable := *ours.DeepCopy(), *istios.DeepCopy(), *ours.DeepCopy()
	delete(released.Annotations, NodeFilesAnnotation)
	istiosOverOurs.Annotations = ours.Annotations
	oursWithIstiosVariable.Spec.Containers[0].Env = istios.Spec.Containers[0].Env
	with := func(template corev1.PodTemplateSpec, image, generation string) blueprint {
		spec := template.Spec.DeepCopy()
		spec.Containers[0].Image = image
		spec.Containers = append([]corev1.Container{{Name: "injected", Image: "logger:1.22"}}, spec.Containers...)
		return newBlueprint(generation, template.Annotations, *spec)
	}
	usual := with(ours, thisImage, "1")
	const current, inline, istio = install.SuccessorCurrent, install.SuccessorInline, install.SuccessorIstio
	for name, tc := range map[string]struct {
		own, next blueprint
		want      install.Successor
	}{
		"a restart": {usual, usual, current},
		"the last release's chart, with a tag that moves": {usual, with(released, thisImage, "2"), inline},
		"this version from another registry":              {usual, with(ours, "mirror.example.com/install-cni:"+version.Version, "2"), current},
		"a changed setting":                               {usual, with(ours, thisImage, "2"), current},
		"an upgrade":                                      {usual, with(ours, laterImage, "2"), current},
		"an upgrade by digest":                            {usual, with(ours, opaqueImage, "2"), current},
		"an upgrade with Istio's variables":               {usual, with(oursWithIstiosVariable, laterImage, "2"), current},
		"an upgrade of builds numbered as Istio":          {with(ours, "cni:1.27.0", "1"), with(ours, "cni:1.28.0", "2"), current},
		"a restart from a mirror, unannotated":            {with(released, "mirror/install-cni:0.2.0", "4"), with(released, thisImage, "4"), current},
		"a change under Istio's chart and a Role":         {with(istios, thisImage, "1"), with(istios, thisImage, "2"), current},

		"the last release":                    {usual, with(released, releasedImage, "2"), inline},
		"the last release by digest":          {usual, with(released, opaqueImage, "2"), inline},
		"our chart, the last release's image": {usual, with(ours, releasedImage+"@sha256:00", "2"), inline},
		"Istio's chart, this image":           {usual, with(istios, thisImage, "2"), inline},
		"Istio's chart, the last release's":   {usual, with(istios, releasedImage, "2"), inline},
		"Istio's chart and image":             {usual, with(istios, istioImage, "2"), istio},
		"Istio's chart, by digest":            {usual, with(istios, opaqueImage, "2"), istio},
		"Istio's DaemonSet in place of ours":  {usual, with(istios, istioImage, "1"), istio},
		"Istio's manifest applied over ours":  {usual, with(istiosOverOurs, opaqueImage, "2"), istio},
		"our chart, Istio's image":            {usual, with(ours, istioImage, "2"), istio},
	} {
		if got := successor(tc.own, tc.next); got != tc.want {
			t.Errorf("%s: got successor %d, want %d", name, got, tc.want)
		}
	}
}

func (f *fixture) setTemplate(t *testing.T, template corev1.PodTemplateSpec, image string) {
	daemonSets := f.Server.Client.AppsV1().DaemonSets(f.Name)
	daemonSet, err := daemonSets.Get(t.Context(), Name, metav1.GetOptions{})
	f.Must(err)
	daemonSet.Spec.Template = *template.DeepCopy()
	daemonSet.Spec.Template.Spec.NodeSelector, daemonSet.Spec.Template.Spec.Containers[0].Image = nil, image
	_, err = daemonSets.Update(t.Context(), daemonSet, metav1.UpdateOptions{})
	f.Must(err)
}

func TestAnOpenWatchDeliversARollbackThatTakesTheRBACAway(t *testing.T) {
	f := newFixture(t, underOurChart(t), minWatchTimeout)
	f.start(t)
	f.waitLog("watching DaemonSet")
	f.RevokeExtraRules()
	if got := f.watcher.Outlook(); got.Successor != install.SuccessorCurrent {
		t.Fatalf("before the rollback: %+v", got)
	}
	f.setTemplate(t, renderTemplate(t, istioChart()), istioImage)
	f.Eventually("Istio's agent comes next", func() bool {
		return f.watcher.Outlook() == Outlook{Successor: install.SuccessorIstio, Image: istioImage}
	})
}

// With OnDelete, or in a slow rollout, the agent's container can restart long after the template has changed.
func TestATemplateThatChangedBeforeTheAgentStartedIsNotTakenForItsOwn(t *testing.T) {
	f := newFixture(t, underOurChart(t), minWatchTimeout)
	own := f.MeshPod(f.watcher.agent.Pod)
	own.Spec.Containers = []corev1.Container{{Name: "install-cni", Image: thisImage}}
	f.Create(own)
	f.setTemplate(t, renderTemplate(t, ourChart), releasedImage)
	f.start(t)
	f.waitLog("watching DaemonSet")
	if got := f.watcher.Outlook(); got != (Outlook{Successor: install.SuccessorInline, Image: releasedImage}) {
		t.Errorf("got %+v", got)
	}
}
