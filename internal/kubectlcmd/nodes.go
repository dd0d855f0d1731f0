package kubectlcmd

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/diagnosis"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/fleet"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/precheck"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/status"
	"github.com/mesh-capture/istio-cni/internal/operator/render"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

const (
	defaultConcurrency = 50
	maxConcurrency     = 500
)

// collector makes a report on some of a cluster's nodes.
type collector[R report] func(context.Context, *fleet.Cluster, fleet.Selection, fleet.Limits) (R, error)

// aboutNodes gives a command the arguments and flags that choose nodes, and has it print what collect finds.
func aboutNodes[R report](g *globals, cmd *cobra.Command, timeout time.Duration, collect collector[R]) *cobra.Command {
	var selection fleet.Selection
	var limits fleet.Limits
	flags := cmd.Flags()
	flags.StringVarP(&selection.Labels, "selector", "l", "", "only the nodes with these labels, such as pool=web")
	flags.IntVar(&limits.Concurrency, "concurrency", defaultConcurrency, "how many nodes to ask at once")
	flags.DurationVar(&limits.Timeout, "node-timeout", timeout, "how long each node has to answer")
	cmd.ValidArgsFunction = g.completeNodes
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch _, err := labels.Parse(selection.Labels); {
		case err != nil:
			return remedy.Wrap(fmt.Errorf("--selector: %w", err), "write it like pool=web")
		case selection.Labels != "" && len(args) > 0:
			return remedy.New("nodes are chosen both by name and by --selector", "give only one of the two")
		case limits.Concurrency < 1 || limits.Concurrency > maxConcurrency:
			return remedy.Wrap(fmt.Errorf("--concurrency: %d is out of range", limits.Concurrency), "give a number from 1 to %d", maxConcurrency)
		case limits.Timeout <= 0:
			return remedy.Wrap(fmt.Errorf("--node-timeout: %v is not positive", limits.Timeout), "write it like %v", timeout)
		}
		for _, arg := range args {
			selection.Names = append(selection.Names, withoutKind(arg, "node", "nodes", "no"))
		}
		limits.Progress = g.terminal()
		cluster, err := g.connectForNodes()
		if err != nil {
			return err
		}
		found, err := collect(cmd.Context(), cluster, selection, limits)
		if err != nil {
			return err
		}
		return g.print(found)
	}
	return cmd
}

// withoutKind takes a name as kubectl get -o name prints it, too.
func withoutKind(arg string, kinds ...string) string {
	arg = strings.TrimSpace(arg)
	for _, kind := range kinds {
		arg = strings.TrimPrefix(arg, kind+"/")
	}
	return arg
}

func (g *globals) statusCommand() *cobra.Command {
	var patience time.Duration
	cmd := aboutNodes(g, &cobra.Command{
		Use:     "status [NODE...]",
		Short:   "Show each node's agent, and every pod that is uncaptured or refused",
		Example: "  kubectl istio-cni status\n  kubectl istio-cni status -l pool=web -o json",
	}, 30*time.Second, func(ctx context.Context, cluster *fleet.Cluster, selection fleet.Selection, limits fleet.Limits) (status.Report, error) {
		return status.Await(ctx, cluster, selection, limits, patience)
	})
	cmd.Flags().DurationVar(&patience, "wait", 0, "keep asking for this long, such as 2m, until all is well")
	return cmd
}

func (g *globals) doctorCommand() *cobra.Command {
	return aboutNodes(g, &cobra.Command{
		Use:   "doctor [NODE...]",
		Short: "Check nodes in depth, and give a remedy for each fault",
		Long: "Check everything between each node's runtime and a captured connection, and give a remedy for each fault.\n" +
			"For one node it shows every check. For several it groups those that have the same fault.",
		Example: "  kubectl istio-cni doctor\n  kubectl istio-cni doctor node-7",
	}, 90*time.Second, diagnosis.Collect)
}

func (g *globals) precheckCommand() *cobra.Command {
	var options precheck.Options
	cmd := aboutNodes(g, &cobra.Command{
		Use:   "precheck [NODE...]",
		Short: "Say whether it is safe to install, upgrade or switch from Istio's CNI, and with which command",
		Long: "Say whether it is safe to install, upgrade or switch from Istio's CNI, and with which command.\n" +
			"It runs a short-lived probe on each node, which changes none of the node's files and leaves the image there.\n" +
			"Without -f it starts from the values that the cluster has now.",
		Example: "  kubectl istio-cni precheck --set hub=registry.example.com/mesh\n  kubectl istio-cni precheck -f values.yaml",
	}, 3*time.Minute, func(ctx context.Context, cluster *fleet.Cluster, selection fleet.Selection, limits fleet.Limits) (precheck.Report, error) {
		options.Stdin, options.Target = g.In, precheck.Target{Kubeconfig: *g.kubectl.KubeConfig, Context: *g.kubectl.Context}
		return precheck.Run(ctx, cluster, selection, limits, options)
	})
	flags := cmd.Flags()
	flags.StringArrayVarP(&options.Files, "values", "f", nil, "a file of the chart's values, as for helm (repeatable)")
	flags.StringArrayVar(&options.Set, "set", nil, "values, as for helm (repeatable)")
	flags.StringArrayVar(&options.SetString, "set-string", nil, "values that are text, as for helm (repeatable)")
	flags.StringVar(&options.Chart, "chart", render.Address("istio-cni"), "what the printed command calls the chart; the checks use the copy that is built in")
	flags.BoolVar(&options.Strict, "strict", false, "exit 1 on a warning too")
	return cmd
}
