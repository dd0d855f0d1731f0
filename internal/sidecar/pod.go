// Package sidecar reads a Kubernetes pod: whether the plugin captures it, with which settings, and what
// about it looks like a mistake. It has its own pod type because linking Kubernetes' would slow every ADD.
package sidecar

import (
	"maps"
	"slices"
)

// The containers that istiod injects.
const (
	ProxyContainer      = "istio-proxy"
	InitContainer       = "istio-init"
	ValidationContainer = "istio-validation"
)

// Pod is the part of a pod, or of a pod template, that bears on capture. It decodes from either's JSON.
type Pod struct {
	Metadata Metadata `json:"metadata"`
	Spec     Spec     `json:"spec"`
}

// Metadata is a pod's identity, labels and annotations.
type Metadata struct {
	Namespace   string            `json:"namespace,omitempty"`
	Name        string            `json:"name,omitempty"`
	UID         string            `json:"uid,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
}

// Spec is a pod's containers and how they run.
type Spec struct {
	HostNetwork      bool            `json:"hostNetwork,omitempty" yaml:"hostNetwork"`
	RuntimeClassName string          `json:"runtimeClassName,omitempty" yaml:"runtimeClassName"`
	SecurityContext  SecurityContext `json:"securityContext,omitzero" yaml:"securityContext"`
	InitContainers   []Container     `json:"initContainers,omitempty" yaml:"initContainers"`
	Containers       []Container     `json:"containers,omitempty"`
}

// Container is one container. Args and Env matter only on the proxy.
type Container struct {
	Name            string          `json:"name"`
	Args            []string        `json:"args,omitempty"`
	Env             []EnvVar        `json:"env,omitempty"`
	SecurityContext SecurityContext `json:"securityContext,omitzero" yaml:"securityContext"`
}

// EnvVar is a variable with a literal value.
type EnvVar struct {
	Name  string `json:"name"`
	Value string `json:"value,omitempty"`
}

// SecurityContext is who a pod or a container runs as.
type SecurityContext struct {
	RunAsUser  *int64 `json:"runAsUser,omitempty" yaml:"runAsUser"`
	RunAsGroup *int64 `json:"runAsGroup,omitempty" yaml:"runAsGroup"`
}

const mirrorAnnotation = "kubernetes.io/config.mirror"

// Is reports whether this is the pod that the kubelet knows by uid. A name is not enough, because a
// StatefulSet reuses them; a static pod's mirror has its own UID. An empty uid matches any pod.
func (p Pod) Is(uid string) bool {
	return uid == "" || uid == p.Metadata.UID || uid == p.Metadata.Annotations[mirrorAnnotation]
}

// Container finds a container or an init container, where a native sidecar lives.
func (p Pod) Container(name string) (Container, bool) {
	for _, c := range p.containers() {
		if c.Name == name {
			return c, true
		}
	}
	return Container{}, false
}

func (p Pod) containers() []Container {
	return slices.Concat(p.Spec.InitContainers, p.Spec.Containers)
}

// env returns a variable's value. The last one wins, as in the container.
func (c Container) env(name string) string {
	for _, v := range slices.Backward(c.Env) {
		if v.Name == name {
			return v.Value
		}
	}
	return ""
}

// Trimmed returns the pod without what this package never reads, for a cache to hold.
func (p Pod) Trimmed() Pod {
	p.Metadata.Labels, p.Metadata.Annotations = relevant(p.Metadata.Labels), relevant(p.Metadata.Annotations)
	p.Spec.InitContainers, p.Spec.Containers = trimmed(p.Spec.InitContainers), trimmed(p.Spec.Containers)
	return p
}

func relevant(all map[string]string) map[string]string {
	var kept map[string]string
	for key, value := range all {
		_, misspelt := meantKey(key)
		if misspelt || key == mirrorAnnotation || slices.Contains(knownKeys, key) {
			if kept == nil {
				kept = map[string]string{}
			}
			kept[key] = value
		}
	}
	return kept
}

func trimmed(containers []Container) []Container {
	var kept []Container
	for _, c := range containers {
		slim := Container{Name: c.Name, SecurityContext: c.SecurityContext}
		if c.Name == ProxyContainer {
			slim.Args = slices.Clone(c.Args[:min(len(c.Args), 2)])
			for _, v := range c.Env {
				if slices.Contains(proxyVariables, v.Name) {
					slim.Env = append(slim.Env, v)
				}
			}
		}
		kept = append(kept, slim)
	}
	return kept
}

// Injected returns the pod with what injection adds and Decide looks for, where that is missing.
func (p Pod) Injected() Pod {
	annotations := map[string]string{Status: "{}"}
	maps.Copy(annotations, p.Metadata.Annotations)
	p.Metadata.Annotations = annotations
	if _, ok := p.Container(ProxyContainer); !ok {
		p.Spec.Containers = append(slices.Clip(p.Spec.Containers), Container{Name: ProxyContainer})
	}
	return p
}
