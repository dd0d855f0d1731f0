// Package agentapi is the protocol on the node agent's Unix socket, which only root can open. The plugin
// uses it to ask about a pod, to have an ambient pod enrolled, and to report how an ADD ended;
// `istio-iptables inspect`, to find a pod's network namespace.
//
// Each request is one line of JSON, and gets one line in answer. It is not HTTP because setting that up
// would cost every ADD more than the lookup itself does.
// Plugin and agent may be of different releases, so fields are only ever added.
package agentapi

import (
	"net/netip"
	"path/filepath"
	"time"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/exclusion"
)

// SocketFile is the socket's name in the run directory.
const SocketFile = "agent.sock"

// OptedOutDir is the folder in the run directory where the agent lists the pods that it has seen with a
// proxy but outside the mesh. Other releases look for it under this name.
const OptedOutDir = "outsiders"

// OptedOutFile is the empty file that lists a pod there.
func OptedOutFile(runDir, uid string) string { return filepath.Join(runDir, OptedOutDir, uid) }

// PodRef names a pod. UID is empty where the runtime does not give one.
type PodRef struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	UID       string `json:"uid,omitempty"`
}

func (r PodRef) String() string { return r.Namespace + "/" + r.Name }

// Result is how an ADD ended. It is a metric label.
type Result string

// The results.
const (
	Captured Result = "captured"
	Skipped  Result = "skipped"
	Failed   Result = "failed"
)

// Step is the source that told an ADD about its pod, or was the last to be asked. It is a metric label.
type Step string

// The steps, in the order that they are tried.
const (
	StepArgs        Step = "args"
	StepAnnotations Step = "annotations"
	StepAgent       Step = "agent"
	StepAPIServer   Step = "apiserver"
)

// Report describes one ADD.
type Report struct {
	Pod    PodRef `json:"pod"`
	Result Result `json:"result"`
	Reason string `json:"reason"`
	Step   Step   `json:"step"`
	// Backend is the netfilter.Backend that holds a captured pod's rules.
	Backend string `json:"backend,omitempty"`
	// HostBackend repeats Backend if the choice depended only on the host, so the agent can use the same
	// one for other pods. It is empty if the pod forced the choice, by having rules or a user namespace.
	HostBackend string        `json:"hostBackend,omitempty"`
	Netns       string        `json:"netns,omitempty"`
	Duration    time.Duration `json:"duration"`
	// PassedOver says, for each backend that was tried before Backend, why it did not work.
	PassedOver []string `json:"passedOver,omitempty"`
	// DropIn is whether the runtime took the plugin's block from a drop-in, which proves that it reads them.
	DropIn bool `json:"dropIn,omitempty"`
	// Ambient is whether the pod was found to be an ambient one, whether or not it was then enrolled.
	Ambient bool `json:"ambient,omitempty"`
	// Addrs are those in the primary CNI's result. They are sent for every pod while ambient mode is on,
	// because a pod outside the mesh may have been given the address of an ambient pod that has gone.
	Addrs []netip.Addr `json:"addrs,omitempty"`
}

// Located is a pod with its network namespace, as a path in the agent's container.
type Located struct {
	Pod   mesh.Pod `json:"pod"`
	Netns string   `json:"netns"`
	// Exclusions are those that the pod would get if it started now with a sidecar.
	Exclusions exclusion.Layers `json:"exclusions,omitempty"`
	// Ambient is nil unless the pod should be enrolled, or has yet to be released.
	Ambient *AmbientPod `json:"ambient,omitempty"`
}

// request is a line from a client. Exactly one field is set, and it says what is asked.
type request struct {
	Pod    *PodRef `json:"pod,omitempty"`
	Locate *PodRef `json:"locate,omitempty"`
	Report *Report `json:"report,omitempty"`
	// Namespace asks for a pod's Namespace.
	Namespace *PodRef `json:"namespace,omitempty"`

	Judge *PodRef `json:"judge,omitempty"`
	// Enrol has one descriptor sent with it, by SCM_RIGHTS.
	Enrol         *Enrolment `json:"enrol,omitempty"`
	Del           *Sandbox   `json:"del,omitempty"`
	AmbientStatus *struct{}  `json:"ambientStatus,omitempty"`
}

// response is the agent's answer. It is empty for a report and for a del.
type response struct {
	Error   string      `json:"error,omitempty"`
	Pod     *mesh.Pod   `json:"pod,omitempty"`
	Netns   string      `json:"netns,omitempty"`
	Ambient *AmbientPod `json:"ambient,omitempty"`

	Namespace  *mesh.Namespace  `json:"namespace,omitempty"`
	Exclusions exclusion.Layers `json:"exclusions,omitempty"`

	Verdict  *Verdict  `json:"verdict,omitempty"`
	Enrolled *enrolled `json:"enrolled,omitempty"`
	// Refused marks an Error as that of an enrolment that was tried, and not of an agent that cannot try one.
	Refused       bool           `json:"refused,omitempty"`
	AmbientStatus *AmbientStatus `json:"ambientStatus,omitempty"`
}

// pluginResponse is the part of a response that the plugin reads. encoding/json first studies every type that
// a value could hold, and for the whole response that takes longer than the agent does to answer.
type pluginResponse struct {
	Error     string          `json:"error"`
	Pod       *mesh.Pod       `json:"pod"`
	Namespace *mesh.Namespace `json:"namespace"`
	Verdict   *Verdict        `json:"verdict"`
	Enrolled  *enrolled       `json:"enrolled"`
	Refused   bool            `json:"refused"`
}

func (r *response) problem() string       { return r.Error }
func (r *pluginResponse) problem() string { return r.Error }

// enrolled is the one answer that lets an ambient pod start. The mere absence of an error does not.
type enrolled struct {
	Backend string `json:"backend"`
}
