package repair

import (
	"os"
	"path/filepath"

	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
)

// optedOutPods is a folder with an empty file for the UID of each pod that has a proxy container but is
// outside the mesh. An edit could make such a pod look like a mesh pod that lost its rules, and repair
// must not then capture it. A removed label leaves no trace on the pod, so the next agent could not
// tell without the file. A reboot empties the run directory, and the plugin then decides afresh.
type optedOutPods string

func optedOutPodsIn(runDir string) optedOutPods {
	return optedOutPods(filepath.Join(runDir, agentapi.OptedOutDir))
}

func (o optedOutPods) file(uid string) string { return filepath.Join(string(o), uid) }

func (o optedOutPods) add(pod *podcache.Pod) error {
	if o.has(pod) {
		return nil // an idle agent writes nothing
	}
	if err := os.MkdirAll(string(o), 0o700); err != nil {
		return err
	}
	return os.WriteFile(o.file(pod.Metadata.UID), nil, 0o600)
}

func (o optedOutPods) has(pod *podcache.Pod) bool {
	_, err := os.Lstat(o.file(pod.Metadata.UID))
	return err == nil
}

// prune forgets the pods that no longer exist.
func (o optedOutPods) prune(exists func(uid string) bool) {
	files, _ := os.ReadDir(string(o)) // most nodes have no such folder
	for _, file := range files {
		if !exists(file.Name()) {
			os.Remove(o.file(file.Name()))
		}
	}
}

// Purge removes what repair keeps in the agent's run directory.
func Purge(runDir string) error { return os.RemoveAll(string(optedOutPodsIn(runDir))) }
