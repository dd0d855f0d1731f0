package podcache

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"slices"
	"time"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
)

// Pod is what the agent keeps of a pod. It decodes from the API server's JSON.
type Pod struct {
	mesh.Pod
	ResourceVersion string
	// Workload is the kind and name of the pod's controller, or of the pod itself.
	Workload string
	// Marked is whether it has the annotation in Keys, and Labelled whether it has the label.
	Marked, Labelled bool
	// StatusAddedLater is whether someone other than its creator wrote sidecar.Status.
	StatusAddedLater bool
	// UserNamespace is whether it has hostUsers: false.
	UserNamespace bool

	// Over is whether it has finished or is being deleted.
	Over bool
	// Starting is whether it has yet to get past its init containers.
	Starting bool
	Addrs    []netip.Addr
	// Init has the init containers that have ended at least once.
	Init []InitStatus
}

// InitStatus is how an init container's current and previous runs ended, if they have.
type InitStatus struct {
	Name      string
	Now, Last *Exit
}

// Exit is the end of a container's run.
type Exit struct {
	Code      int       `json:"exitCode"`
	Reason    string    `json:"reason"`
	Message   string    `json:"message"`
	StartedAt time.Time `json:"startedAt"`
}

// Succeeded is false for a run that has not ended.
func (e *Exit) Succeeded() bool { return e != nil && (e.Code == 0 || e.Reason == "Completed") }

// Ref names the pod.
func (p Pod) Ref() agentapi.PodRef {
	return agentapi.PodRef{Namespace: p.Metadata.Namespace, Name: p.Metadata.Name, UID: p.Metadata.UID}
}

// Keys names an annotation and a label whose presence is kept, besides those that bear on capture.
type Keys struct{ Annotation, Label string }

// decoded is a pod on its way into the cache: slim, but with all of its keys.
type decoded struct {
	Pod
	annotations, labels []string
}

func (d decoded) keep(keys Keys) Pod {
	d.Marked, d.Labelled = slices.Contains(d.annotations, keys.Annotation), slices.Contains(d.labels, keys.Label)
	return d.Pod
}

type containerStatus struct {
	Name             string
	State, LastState struct {
		Running    *struct{}
		Terminated *Exit
	}
}

// rest is the part of a pod's JSON that mesh.Pod leaves out.
type rest struct {
	Metadata struct {
		ResourceVersion   string
		DeletionTimestamp string
		OwnerReferences   []struct {
			Kind, Name string
			Controller bool
		}
		ManagedFields []struct{ FieldsV1 json.RawMessage }
	}
	Spec struct {
		HostUsers      *bool
		InitContainers []struct{ Name, RestartPolicy string }
	}
	Status struct {
		Phase                                    string
		PodIPs                                   []struct{ IP string }
		InitContainerStatuses, ContainerStatuses []containerStatus
	}
}

func (d *decoded) UnmarshalJSON(data []byte) error {
	var whole mesh.Pod
	var r rest
	if err := json.Unmarshal(data, &whole); err != nil {
		return err
	}
	if err := json.Unmarshal(data, &r); err != nil {
		return err
	}
	d.Pod = Pod{
		Pod:             sidecar.Trimmed(whole),
		ResourceVersion: r.Metadata.ResourceVersion,
		Workload:        "Pod/" + whole.Metadata.Name,
		Over:            r.Metadata.DeletionTimestamp != "" || r.Status.Phase == "Succeeded" || r.Status.Phase == "Failed",
		UserNamespace:   r.Spec.HostUsers != nil && !*r.Spec.HostUsers,
		Starting:        r.starting(),
	}
	for key := range whole.Metadata.Annotations {
		d.annotations = append(d.annotations, key)
	}
	for key := range whole.Metadata.Labels {
		d.labels = append(d.labels, key)
	}
	for _, owner := range r.Metadata.OwnerReferences {
		if owner.Controller {
			d.Workload = owner.Kind + "/" + owner.Name
		}
	}
	for _, manager := range r.Metadata.ManagedFields {
		owns := func(field string) bool { return bytes.Contains(manager.FieldsV1, []byte(`"f:`+field+`"`)) }
		d.StatusAddedLater = d.StatusAddedLater || owns(sidecar.Status) && !owns("containers")
	}
	for _, ip := range r.Status.PodIPs {
		if addr, err := netip.ParseAddr(ip.IP); err == nil {
			d.Addrs = append(d.Addrs, addr)
		}
	}
	for _, s := range r.Status.InitContainerStatuses {
		if s.State.Terminated != nil || s.LastState.Terminated != nil {
			d.Init = append(d.Init, InitStatus{s.Name, s.State.Terminated, s.LastState.Terminated})
		}
	}
	return nil
}

// starting cannot go by the phase alone: in a new sandbox a Running pod runs its init containers again.
func (r rest) starting() bool {
	if slices.ContainsFunc(r.Status.ContainerStatuses, func(s containerStatus) bool { return s.State.Running != nil }) {
		return false
	}
	for _, c := range r.Spec.InitContainers {
		done := slices.ContainsFunc(r.Status.InitContainerStatuses, func(s containerStatus) bool {
			return s.Name == c.Name && s.State.Terminated.Succeeded()
		})
		if nativeSidecar := c.RestartPolicy == "Always"; !done && !nativeSidecar {
			return true
		}
	}
	return r.Status.Phase == "Pending"
}
