package daemonset

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/kube"
)

const (
	// NodeFilesAnnotation is on the pod template of our chart. It says which version of the files on a node
	// the chart's agent knows. Release 0.1.0, which has no such annotation, knows version 1.
	NodeFilesAnnotation = "mesh-capture/node-files"
	// NodeFilesVersion is the version that this agent writes. Version 2 added the drop-in.
	NodeFilesVersion = 2

	// podGenerationLabel is set by the DaemonSet controller, to the generation of the template that it used.
	podGenerationLabel = "pod-template-generation"
)

var (
	// istioTag is how Istio numbers its images: 1.27.3, 1.27.3-distroless, 1.28-alpha.5f2a.
	istioTag = regexp.MustCompile(`^1\.\d\d([.-].*)?$`)
	// inlineOnlyTag matches our releases that know no drop-in.
	inlineOnlyTag = regexp.MustCompile(`^v?0\.1\.0$`)
)

// blueprint is what a pod, or a template for one, shows of the agent in it.
type blueprint struct {
	image string
	// generation is that of the DaemonSet's template, and may be empty.
	generation string
	// nodeFiles is the value of NodeFilesAnnotation, or 0.
	nodeFiles  int
	istioChart bool
}

func newBlueprint(generation string, annotations map[string]string, spec corev1.PodSpec) blueprint {
	b := blueprint{generation: generation}
	b.nodeFiles, _ = strconv.Atoi(annotations[NodeFilesAnnotation]) // a value that is no number promises nothing
	if len(spec.Containers) == 0 {
		return b
	}
	agent := spec.Containers[max(0, slices.IndexFunc(spec.Containers, func(c corev1.Container) bool { return c.Name == "install-cni" }))]
	b.image = agent.Image
	// Our chart never has Istio's volume, so that counts even beside our annotation, which stays behind when
	// another tool applies Istio's manifest over ours. The variable may have come to our chart as a value.
	istiosVolume := slices.ContainsFunc(spec.Volumes, func(v corev1.Volume) bool { return v.Name == "cni-netns-dir" })
	istiosVariable := slices.ContainsFunc(agent.Env, func(v corev1.EnvVar) bool { return v.Name == "REPAIR_RUN_AS_DAEMON" })
	b.istioChart = istiosVolume || istiosVariable && b.nodeFiles == 0
	return b
}

// tag is the image's, or empty if it has none.
func (b blueprint) tag() string {
	name, _, _ := strings.Cut(b.image, "@")
	_, tag, _ := strings.Cut(name[strings.LastIndexByte(name, '/')+1:], ":")
	return tag
}

// sameImage allows for an admission webhook that sends each pod to a mirror, or pins its digest.
func (b blueprint) sameImage(other blueprint) bool {
	return b.image == other.image || b.generation != "" && b.generation == other.generation && b.tag() == other.tag()
}

// successor says which agent the template next will start, when own describes this one.
//
// A mistake costs something either way. To take a current agent for an older one removes the drop-in until
// it has started, and a primary CNI that rewrites its file meanwhile lets pods through. The opposite mistake
// leaves files that nothing will ever update or remove. So only a known image or our annotation keeps them.
func successor(own, next blueprint) install.Successor {
	switch {
	case own.sameImage(next) && next.istioChart && !own.istioChart:
		// Istio's chart will not let it watch the DaemonSet, so it could not hand over in its turn.
		return install.SuccessorInline
	case own.sameImage(next) && own.nodeFiles > 0 && next.nodeFiles == 0:
		// The chart has gone back, and a tag such as latest may have gone back with it.
		return install.SuccessorInline
	case own.sameImage(next):
		return install.SuccessorCurrent
	case inlineOnlyTag.MatchString(next.tag()):
		return install.SuccessorInline
	case next.istioChart:
		return install.SuccessorIstio
	case istioTag.MatchString(next.tag()) && !istioTag.MatchString(own.tag()): // unless our builds are numbered so here
		return install.SuccessorIstio
	case next.nodeFiles >= NodeFilesVersion:
		return install.SuccessorCurrent
	default:
		return install.SuccessorInline
	}
}

// ownBlueprint describes this agent's pod. If that cannot be read, as after a forced deletion, the template
// that the DaemonSet had when the agent started is the best guess.
func (w *Watcher) ownBlueprint() blueprint {
	var pod corev1.Pod
	if err := w.get(kube.Target{Resource: kube.Pods, Namespace: w.agent.Namespace, Name: w.agent.Pod}, &pod); err != nil {
		w.log.Debug("the agent's own pod cannot be read", "error", err)
		return *cmp.Or(w.firstSeen.Load(), &blueprint{})
	}
	return newBlueprint(pod.Labels[podGenerationLabel], pod.Annotations, pod.Spec)
}
