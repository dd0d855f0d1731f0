package deployments

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

const chartDir = "charts/istio-cni"

// helm runs the program with a values file on its standard input, and none of the user's settings.
func helm(t *testing.T, values string, args ...string) (string, error) {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command(testenv.Program(t, "helm"), append(args, "--namespace", "mesh", "--values", "-")...)
	cmd.Env = testenv.BriefEnv("HOME="+t.TempDir(), "KUBECONFIG="+os.DevNull)
	cmd.Stdin, cmd.Stderr = strings.NewReader(values), &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", errors.Join(err, errors.New(stderr.String()))
	}
	return string(out), nil
}

// rendered maps Kind/name to an object's YAML.
type rendered map[string]string

func render(t *testing.T, values string, args ...string) rendered {
	t.Helper()
	out, err := helm(t, values, append([]string{"template", "release", chartDir}, args...)...)
	if err != nil {
		t.Fatal(err)
	}
	objects := rendered{}
	for document := range strings.SplitSeq(out, "\n---\n") {
		var head struct {
			Kind     string
			Metadata struct{ Name string }
		}
		if err := yaml.Unmarshal([]byte(document), &head); err != nil {
			t.Fatalf("%v in:\n%s", err, document)
		}
		objects[head.Kind+"/"+head.Metadata.Name] = document
	}
	return objects
}

func decode[T any](t *testing.T, objects rendered, id string) (object T) {
	t.Helper()
	if objects[id] == "" {
		t.Fatalf("%s is not rendered", id)
	}
	if err := yaml.UnmarshalStrict([]byte(objects[id]), &object); err != nil {
		t.Fatalf("%s: %v", id, err)
	}
	return object
}

func (r rendered) daemonSet(t *testing.T) appsv1.DaemonSet {
	t.Helper()
	return decode[appsv1.DaemonSet](t, r, "DaemonSet/istio-cni-node")
}

func (r rendered) container(t *testing.T) corev1.Container {
	t.Helper()
	return r.daemonSet(t).Spec.Template.Spec.Containers[0]
}

func (r rendered) settings(t *testing.T) map[string]string {
	t.Helper()
	return decode[corev1.ConfigMap](t, r, "ConfigMap/istio-cni-config").Data
}

func (r rendered) hostPaths(t *testing.T) map[string]string {
	t.Helper()
	paths := map[string]string{}
	for _, volume := range r.daemonSet(t).Spec.Template.Spec.Volumes {
		paths[volume.Name] = volume.HostPath.Path
	}
	return paths
}
