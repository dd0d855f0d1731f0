package deployments

import (
	"maps"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

const (
	taintOn     = "startupTaint: {enabled: true}\n"
	taintKey    = "cni.istio.io/not-ready"
	taintPolicy = "MutatingAdmissionPolicy/istio-cni-startup-taint"
	servedBeta  = "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy"
	servedV1    = "--api-versions=admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"
)

func TestTaintIsOffUnlessAskedFor(t *testing.T) {
	for id, text := range render(t, "startupTaint: {key: example.com/a}", servedV1) {
		if strings.Contains(strings.ToLower(text), "taint") || strings.Contains(text, "patch") || strings.Contains(text, "example.com/a") {
			t.Errorf("%s:\n%s", id, text)
		}
	}
}

func TestTaintPolicyIsInTheVersionThatIsServed(t *testing.T) {
	for served, want := range map[string]string{
		"--api-versions=admissionregistration.k8s.io/v1beta1": "",
		servedBeta:                  "admissionregistration.k8s.io/v1beta1",
		servedBeta + " " + servedV1: "admissionregistration.k8s.io/v1",
	} {
		policy := render(t, taintOn, strings.Fields(served)...)[taintPolicy]
		expect(t, "the policy's version with "+served, parse[struct{ APIVersion string }](t, policy).APIVersion, want)
	}
}

func TestTaintObjectsAreInOneScopeEach(t *testing.T) {
	ids := func(scope string) []string {
		return slices.Collect(maps.Keys(render(t, taintOn+"global: {resourceScope: "+scope+"}", servedV1)))
	}
	expect(t, "objects", slices.Sorted(slices.Values(append(ids("cluster"), ids("namespace")...))), slices.Sorted(slices.Values(ids("all"))))
}

func TestTheAgentAlwaysToleratesItsTaint(t *testing.T) {
	own := corev1.Toleration{Key: "example.com/new", Operator: "Exists"}
	for tolerations, want := range map[string][]corev1.Toleration{
		"null":                         {own},
		"[]":                           {own},
		"[{key: a, operator: Exists}]": {{Key: "a", Operator: "Exists"}, own},
		"[{key: example.com/new, operator: Exists}]": {own},
	} {
		objects := render(t, "cni: {startupTaint: {enabled: true, key: ' example.com/new '}, tolerations: "+tolerations+"}")
		expect(t, "tolerations for "+tolerations, objects.daemonSet(t).Spec.Template.Spec.Tolerations, want)
		expect(t, "the agent's setting", objects.settings(t)["STARTUP_TAINT"], own.Key)
	}
}

func TestBadTaintsAreRefused(t *testing.T) {
	for _, tc := range []struct{ key, kube, want string }{
		{taintKey + ":NoSchedule", "1.34.0", "with no value or effect"},
		{`a" || true || "`, "1.34.0", "is not a taint's key"},
		{strings.Repeat("a", 254) + "/b", "1.34.0", "is not a taint's key"},
		{"node.kubernetes.io/not-ready", "1.34.0", "belongs to Kubernetes"},
		{taintKey, "v1.29.9-eks-1", "takes 1.30"},
	} {
		_, err := helm(t, "startupTaint: {enabled: true, key: '"+tc.key+"'}", "template", chartDir, "--kube-version", tc.kube)
		if err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s on %s: got %v, want an error with %q", tc.key, tc.kube, err, tc.want)
		}
	}
}

func TestNotesSayHowToTaintWhereNoPolicyCan(t *testing.T) {
	out, err := helm(t, taintOn, "install", "release", chartDir, "--dry-run=client")
	if _, notes, _ := strings.Cut(out, "NOTES:"); err != nil || !strings.Contains(notes, "--register-with-taints="+taintKey+":NoSchedule") {
		t.Errorf("%v:%s", err, notes)
	}
}
