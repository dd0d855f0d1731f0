package iptablescmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/iptablescmd/explain"
	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

type inspectFlags struct {
	netns, file, runDir string
	output              outputFormat
}

func inspectCommand(world World) *cobra.Command {
	var f inspectFlags
	cmd := &cobra.Command{
		Use:   "inspect [NAMESPACE/POD]",
		Short: "Show a namespace's live rules and their counters",
		Long: "Shows a network namespace's live capture rules, on any backend, with their counters. Given the pod,\n" +
			"it says how they differ from what the pod should have, and exits 1 if they do.",
		Example: "  kubectl -n istio-system exec istio-cni-node-x7k2p -- istio-iptables inspect shop/web\n" +
			"  istio-iptables inspect --network-namespace /run/netns/cni-1234 -f pod.yaml",
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return f.run(cmd.Context(), args, world) },
	}
	runDir, _ := world.LookupEnv("CNI_AGENT_RUN_DIR")
	flags := cmd.Flags()
	flags.StringVar(&f.netns, "network-namespace", "", "the path of the network namespace (default: this one)")
	flags.StringVarP(&f.file, "filename", "f", "", "the pod's manifest, to compare with; - is stdin")
	flags.StringVar(&f.runDir, "cni-agent-run-dir", cmp.Or(runDir, netconf.DefaultRunDir), "where the node agent's socket is, for NAMESPACE/POD")
	f.output.addFlag(flags)
	return cmd
}

func (f *inspectFlags) run(ctx context.Context, args []string, world World) error {
	pod, path, err := f.target(args, world)
	if err != nil {
		return err
	}
	netns, err := dataplane.Open(path)
	if err != nil {
		return err
	}
	defer netns.Close()
	ctx, cancel := context.WithTimeout(ctx, rulesTimeout)
	defer cancel()
	inspection, err := explain.Inspect(ctx, netns, pod)
	if err != nil {
		return err
	}
	if err := f.output.print(world.Stdout, inspection); err != nil {
		return err
	}
	if c := inspection.Comparison; c != nil && !c.Matches {
		return errors.New("the live rules are not what the pod should have")
	}
	return nil
}

// target returns the pod, if one was given, and the path of the namespace.
func (f *inspectFlags) target(args []string, world World) (*mesh.Pod, string, error) {
	switch {
	case len(args) == 1 && (f.file != "" || f.netns != ""):
		return nil, "", remedy.New("NAMESPACE/POD already names the pod and its namespace", "leave out -f and --network-namespace")
	case len(args) == 1:
		namespace, name, _ := strings.Cut(strings.TrimSpace(args[0]), "/")
		if namespace == "" || name == "" {
			return nil, "", remedy.Wrap(fmt.Errorf("%q does not name a pod", args[0]), "write it like shop/web")
		}
		agent := agentapi.NewClient(f.runDir)
		defer agent.Close()
		found, err := agent.Locate(agentapi.PodRef{Namespace: namespace, Name: name})
		if err != nil {
			return nil, "", remedy.Wrap(fmt.Errorf("find pod %s/%s: %w", namespace, name, err), "run this in the istio-cni-node pod on that pod's node")
		}
		return &found.Pod, found.Netns, nil
	case f.file != "":
		subjects, err := explain.ReadFile(f.file, world.Stdin)
		if err != nil {
			return nil, "", err
		}
		if len(subjects) > 1 {
			return nil, "", remedy.Wrap(fmt.Errorf("%s holds %d pods", f.file, len(subjects)), "give only the one that this namespace belongs to")
		}
		return &subjects[0].Pod, f.netns, nil
	}
	return nil, f.netns, nil
}
