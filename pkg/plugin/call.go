package plugin

import (
	"cmp"
	"encoding/json"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// call is one invocation by the runtime.
type call struct {
	entry      netconf.Entry
	cniVersion string
	prevResult json.RawMessage
	// annotations are the pod's, where the runtime sends them.
	annotations map[string]string
	pod         agentapi.PodRef
	netns       string
	agent       *agentapi.Client
}

func newCall(args *skel.CmdArgs) (*call, error) {
	var fromRuntime struct {
		PrevResult    json.RawMessage `json:"prevResult"`
		RuntimeConfig struct {
			Annotations map[string]string `json:"io.kubernetes.cri.pod-annotations"`
		} `json:"runtimeConfig"`
	}
	parsed, err := netconf.Parse(args.StdinData)
	if err == nil {
		err = json.Unmarshal(args.StdinData, &fromRuntime)
	}
	if err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "istio-cni: "+err.Error(), "")
	}
	return &call{
		entry: parsed, cniVersion: cmp.Or(parsed.CNIVersion, "0.1.0"), prevResult: fromRuntime.PrevResult,
		annotations: fromRuntime.RuntimeConfig.Annotations,
		pod:         parsePodRef(args.Args), netns: args.Netns, agent: agentapi.NewClient(parsed.RunDir),
	}, nil
}

// parsePodRef reads CNI_ARGS. types.LoadArgs would refuse unknown keys, and values that hold "=".
func parsePodRef(cniArgs string) (ref agentapi.PodRef) {
	for pair := range strings.SplitSeq(cniArgs, ";") {
		switch key, value, _ := strings.Cut(pair, "="); key {
		case "K8S_POD_NAMESPACE":
			ref.Namespace = value
		case "K8S_POD_NAME":
			ref.Name = value
		case "K8S_POD_UID":
			ref.UID = value
		}
	}
	return ref
}
