package main

import (
	"fmt"
	"os"
	"path/filepath"

	"sigs.k8s.io/yaml"

	"github.com/mesh-capture/istio-cni/internal/version"
)

const (
	// krewName is also the name of the manifest's file, as krew requires.
	krewName      = "istio-cni"
	kubectlPlugin = "kubectl-istio_cni"
)

type krewManifest struct {
	APIVersion string       `json:"apiVersion"`
	Kind       string       `json:"kind"`
	Metadata   krewMetadata `json:"metadata"`
	Spec       krewSpec     `json:"spec"`
}

type krewMetadata struct {
	Name string `json:"name"`
}

type krewSpec struct {
	Version          string         `json:"version"`
	Homepage         string         `json:"homepage"`
	ShortDescription string         `json:"shortDescription"`
	Description      string         `json:"description"`
	Platforms        []krewPlatform `json:"platforms"`
}

type krewPlatform struct {
	Selector krewSelector `json:"selector"`
	URI      string       `json:"uri"`
	SHA256   string       `json:"sha256"`
	Bin      string       `json:"bin"`
}

type krewSelector struct {
	MatchLabels map[string]string `json:"matchLabels"`
}

// writeKrewManifest tells krew, kubectl's plugin manager, where the kubectl plugin's archives will be.
func (r *release) writeKrewManifest() error {
	manifest := krewManifest{
		APIVersion: "krew.googlecontainertools.github.com/v1alpha2", Kind: "Plugin", Metadata: krewMetadata{Name: krewName},
		Spec: krewSpec{
			Version: "v" + version.Version, Homepage: homepage,
			ShortDescription: "Check a service mesh's CNI plugin on every node",
			Description: "Checks a cluster before the CNI plugin is installed, reports the health of\n" +
				"its agent on every node, and shows how a pod's traffic is captured.\n",
		},
	}
	for _, target := range r.platforms {
		archive := fmt.Sprintf("%s-%s-%s.tar.gz", kubectlPlugin, version.Version, target)
		sum, err := checksum(filepath.Join(r.outDir(), archive))
		if err != nil {
			return err
		}
		manifest.Spec.Platforms = append(manifest.Spec.Platforms, krewPlatform{
			Selector: krewSelector{MatchLabels: map[string]string{"os": target.os, "arch": target.arch}},
			URI:      r.downloads.JoinPath(archive).String(), SHA256: sum, Bin: kubectlPlugin,
		})
	}
	text, err := yaml.Marshal(manifest)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(r.outDir(), krewName+".yaml"), text, 0o644)
}
