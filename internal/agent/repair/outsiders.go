package repair

import (
	"os"
	"path/filepath"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
)

// outsiders remembers the pods that an edit could turn into mesh pods, as an empty file for each UID.
// A removed label leaves no trace on the pod, so the next agent could not tell otherwise. The run
// directory goes at a reboot, when the plugin decides about every pod afresh.
type outsiders string

func (c Config) outsiders() outsiders { return outsiders(filepath.Join(c.RunDir, "outsiders")) }

// note records a pod that is not a mesh pod now. Containers cannot be edited, so most never could be.
func (o outsiders) note(pod *podcache.Pod) error {
	_, hasProxy := pod.Container(sidecar.ProxyContainer)
	if !hasProxy || selfServed(pod) || o.has(pod) {
		return nil
	}
	if err := os.MkdirAll(string(o), 0o700); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(string(o), pod.Metadata.UID), nil, 0o600)
}

func (o outsiders) has(pod *podcache.Pod) bool {
	_, err := os.Lstat(filepath.Join(string(o), pod.Metadata.UID))
	return err == nil
}

func (o outsiders) keepOnly(pods map[string]*tracked) {
	files, _ := os.ReadDir(string(o)) // most nodes have none
	for _, f := range files {
		if pods[f.Name()] == nil {
			os.Remove(filepath.Join(string(o), f.Name()))
		}
	}
}

// Purge removes what repair keeps in the run directory.
func (c Config) Purge() error { return os.RemoveAll(string(c.outsiders())) }

// selfServed pods are none of our business, whatever their annotations come to say.
func selfServed(pod *podcache.Pod) bool {
	_, hasInit := pod.Container(sidecar.InitContainer)
	return hasInit || pod.Spec.HostNetwork
}
