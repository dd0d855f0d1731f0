package precheck

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/mesh-capture/istio-cni/internal/cni/nodereport"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/fleet"
	"github.com/mesh-capture/istio-cni/internal/operator/treepath"
)

// Tool is what installed the CNI, and so must be the one to change it.
type Tool string

// The tools.
const (
	NoTool   Tool = "none"
	Helm     Tool = "helm"
	Istioctl Tool = "istioctl"
	// Operator is this project's istio-operator.
	Operator Tool = "istio-operator"
	ArgoCD   Tool = "argocd"
	// FluxHelm is a HelmRelease, and FluxKustomize a Kustomization of rendered manifests.
	FluxHelm      Tool = "flux-helm"
	FluxKustomize Tool = "flux-kustomize"
	// Manifests were applied by kubectl, or by a tool that is not known.
	Manifests Tool = "manifests"
)

const defaultRelease = "istio-cni"

// Existing is the CNI that the cluster has now.
type Existing struct {
	// Chart is istio or ours, or empty if there is no CNI.
	Chart     string `json:"chart,omitempty"`
	Image     string `json:"image,omitempty"`
	Namespace string `json:"namespace"`
	Tool      Tool   `json:"tool"`
	// Release is the name of the Helm release, or the one to render the chart under.
	Release string `json:"release"`
	// Owner is the Application, HelmRelease or Kustomization, for a GitOps tool.
	Owner string `json:"owner,omitempty"`

	// daemonSet is nil if there is no CNI.
	daemonSet *appsv1.DaemonSet
	agent     agent
	// applier is the manager that applies it on the server's side, if one does.
	applier string
	// stored has the values of its Helm release. It is nil if there is none, or if it may not be read.
	stored values
	// hasNamespace is false if Namespace has yet to be made.
	hasNamespace bool
}

const istiosChart, ourChart = "istio", "ours"

func findExisting(ctx context.Context, cluster *fleet.Cluster) (Existing, error) {
	daemonSet, err := cluster.DaemonSet(ctx)
	if err != nil {
		return Existing{}, err
	}
	core := cluster.Client.CoreV1()
	e := Existing{Namespace: cluster.Namespace(daemonSet), Tool: NoTool, Release: defaultRelease, daemonSet: daemonSet, hasNamespace: true}
	if daemonSet == nil {
		_, err := core.Namespaces().Get(ctx, e.Namespace, metav1.GetOptions{})
		e.hasNamespace = !apierrors.IsNotFound(err) // any other failure will meet the probes too
		return e, nil
	}

	e.agent.pod = daemonSet.Spec.Template
	e.Chart, e.Image = ourChart, e.agent.container().Image
	if fleet.FromIstiosChart(e.agent.pod.Spec) {
		e.Chart = istiosChart
	}
	e.findTool()
	if e.agent.variables, err = cluster.Variables(ctx, e.Namespace, e.agent.pod.Spec); err != nil {
		return e, err
	}
	account, err := core.ServiceAccounts(e.Namespace).Get(ctx, cmp.Or(e.agent.pod.Spec.ServiceAccountName, "default"), metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return e, fleet.Explain("read the agents' service account", err)
	}
	e.agent.pullSecrets = account.ImagePullSecrets
	if e.Tool == Helm || e.Tool == FluxHelm {
		if e.stored, err = storedValues(ctx, cluster, e.Namespace, e.Release); apierrors.IsForbidden(err) {
			err = nil // few may read Secrets; the report then says that the values were not seen
		}
		return e, err
	}
	return e, nil
}

// findTool goes by the marks that each tool leaves on what it applies. A GitOps tool's come first, since it may run Helm.
func (e *Existing) findTool() {
	label, annotation := e.daemonSet.Labels, e.daemonSet.Annotations
	var managers []string
	for _, entry := range e.daemonSet.ManagedFields {
		managers = append(managers, entry.Manager)
		if entry.Operation == metav1.ManagedFieldsOperationApply && annotation[corev1.LastAppliedConfigAnnotation] == "" {
			e.applier = entry.Manager
		}
	}
	release, application := annotation["meta.helm.sh/release-name"], cmp.Or(annotation["argocd.argoproj.io/tracking-id"], label["argocd.argoproj.io/instance"])
	_, byOperator := label["operator.istio.io/managed"]
	flux := func(group string) string {
		return label[group+".toolkit.fluxcd.io/namespace"] + "/" + label[group+".toolkit.fluxcd.io/name"]
	}
	e.Release = cmp.Or(release, defaultRelease)
	switch {
	case flux("helm") != "/":
		e.Tool, e.Owner = FluxHelm, flux("helm")
	case flux("kustomize") != "/":
		e.Tool, e.Owner = FluxKustomize, flux("kustomize")
	case application != "" || slices.Contains(managers, "argocd-controller"):
		e.Tool = ArgoCD
		e.Owner, _, _ = strings.Cut(cmp.Or(application, label["app.kubernetes.io/instance"]), ":")
	case release != "":
		e.Tool = Helm
	case byOperator && e.Chart == ourChart:
		e.Tool = Operator
	case e.Chart == istiosChart && (byOperator || slices.Contains(managers, "istio-operator")):
		e.Tool = Istioctl
	default:
		e.Tool = Manifests
	}
}

// maxReleaseBytes is far more than a Secret of 1 MiB unpacks to, unless it was made to.
const maxReleaseBytes = 64 << 20

// storedValues returns what helm get values prints, or nil if the release is not kept in that namespace's Secrets.
// Helm's own reader would link the drivers of its SQL storage.
func storedValues(ctx context.Context, cluster *fleet.Cluster, namespace, release string) (values, error) {
	var latest *corev1.Secret
	revision := func(secret *corev1.Secret) int {
		number, _ := strconv.Atoi(secret.Labels["version"])
		return number
	}
	options := metav1.ListOptions{LabelSelector: labels.Set{"owner": "helm", "name": release}.String()}
	err := fleet.List(ctx, cluster.Client.CoreV1().Secrets(namespace).List, options, func(secret *corev1.Secret) {
		if latest == nil || revision(secret) > revision(latest) {
			latest = secret
		}
	})
	if err != nil || latest == nil {
		return nil, err
	}
	stored, err := releaseValues(latest.Data["release"])
	if err != nil {
		return nil, fmt.Errorf("read the Helm release in Secret %s/%s: %w", namespace, latest.Name, err)
	}
	return stored, nil
}

// releaseValues reads Helm's record of a release, which is JSON, compressed and then in base64.
func releaseValues(record []byte) (values, error) {
	unpacked, err := gzip.NewReader(base64.NewDecoder(base64.StdEncoding, bytes.NewReader(record)))
	if err != nil {
		return nil, err
	}
	stored := struct {
		Config values `json:"config"`
	}{values{}}
	if err := json.NewDecoder(io.LimitReader(unpacked, maxReleaseBytes)).Decode(&stored); err != nil {
		return nil, err
	}
	return treepath.Merge(stored.Config, nil, nil), nil // never nil, even for a release with no values
}

func (e Existing) checks() []nodereport.Check {
	if e.daemonSet == nil {
		return nil
	}
	owner := metav1.GetControllerOf(e.daemonSet)
	if owner == nil {
		return nil
	}
	return []nodereport.Check{finding(nodereport.Fail, "owner", "first delete that object with --cascade=orphan, which leaves the agents running",
		"the DaemonSet belongs to %s %s, whose controller would undo the change", owner.Kind, owner.Name)}
}

func (e Existing) String() string {
	if e.daemonSet == nil {
		return "no Istio CNI"
	}
	chart := map[string]string{istiosChart: "Istio's chart", ourChart: "this project's chart"}[e.Chart]
	tool := map[Tool]string{
		Helm: "Helm, as release " + e.Release, Istioctl: "istioctl", Operator: "istio-operator", ArgoCD: "Argo CD",
		FluxHelm: "Flux", FluxKustomize: "Flux", Manifests: "applying manifests",
	}[e.Tool]
	return fmt.Sprintf("%s with %s, installed in %s by %s", chart, e.Image, e.Namespace, tool)
}
