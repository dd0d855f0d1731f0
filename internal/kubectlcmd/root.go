// Package kubectlcmd is the command line of kubectl istio-cni. The packages below it do the work: fleet reaches
// the nodes, and status, diagnosis and precheck each make one command's report. It runs on macOS too, so it
// links nothing of the agent's, and runs whatever needs a node in a pod there.
package kubectlcmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/rest"

	"github.com/mesh-capture/istio-cni/internal/kubectlcmd/fleet"
	"github.com/mesh-capture/istio-cni/internal/logging/printable"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// The exit codes, besides 0.
const (
	exitFault = 1
	// exitError is for a command that could not do its work at all.
	exitError = 2
	// exitUnchecked means that no fault was found, and that some node could not be asked.
	exitUnchecked = 3
)

// exitCode is the error of a command that has printed its report, and has nothing to add.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit status %d", int(c)) }

// completer is the name under which kubectl looks for a plugin's completions. A link to the plugin serves.
const completer = "kubectl_complete-istio_cni"

// Run runs a command line, which starts with the program's own name, and returns the exit code.
func Run(ctx context.Context, argv []string, streams genericiooptions.IOStreams) int {
	args := argv[1:]
	if filepath.Base(argv[0]) == completer {
		args = slices.Concat([]string{cobra.ShellCompRequestCmd}, args)
	}
	root := Command(streams)
	root.SetArgs(args)
	err := root.ExecuteContext(ctx)
	if code, reported := errors.AsType[exitCode](err); reported || err == nil {
		return int(code)
	}
	printable.Fprintf(streams.ErrOut, "error: %v\n", err)
	return exitError
}

// globals are the flags of every command.
type globals struct {
	genericiooptions.IOStreams
	kubectl      *genericclioptions.ConfigFlags
	cniNamespace string
	output       outputFormat
}

// Command returns kubectl istio-cni with its subcommands.
func Command(streams genericiooptions.IOStreams) *cobra.Command {
	g := &globals{IOStreams: streams, kubectl: genericclioptions.NewConfigFlags(true), output: textOutput}
	root := &cobra.Command{
		Use:   "kubectl-istio_cni",
		Short: "See whether a cluster captures its mesh pods' traffic, and whether it is safe to install or switch",
		Long: "See whether a cluster captures its mesh pods' traffic, and whether it is safe to install or switch.\n\n" +
			"Exit codes: 0 if all is well, 1 if a fault was found, 2 if the command could not run, and 3 if\n" +
			"no fault was found but some node could not be checked.",
		Annotations:       map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl istio-cni"},
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true}, // kubectl's own script asks for them
	}
	root.SetIn(streams.In)
	root.SetOut(streams.Out)
	root.SetErr(streams.ErrOut)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return remedy.Wrap(err, "%s --help lists the flags", cmd.CommandPath())
	})
	flags := root.PersistentFlags()
	g.kubectl.AddFlags(flags)
	flags.StringVar(&g.cniNamespace, "cni-namespace", "", "the agents' namespace (default: wherever their DaemonSet is, or else "+fleet.DefaultNamespace+")")
	flags.VarP(&g.output, "output", "o", "text or json")
	g.completeFlags(root)
	root.AddCommand(g.precheckCommand(), g.statusCommand(), g.doctorCommand(), g.inspectCommand(), g.explainCommand(), &cobra.Command{
		Use:   "version",
		Short: "Print this plugin's version",
		Args:  cobra.NoArgs,
		Run:   func(*cobra.Command, []string) { fmt.Fprintln(g.Out, version.String()) },
	})
	return root
}

// connect is for the commands about a pod, where -n names the pod's namespace.
func (g *globals) connect() (*fleet.Cluster, error) { return g.connectTo(g.cniNamespace) }

// connectForNodes is for the other commands, where -n can only mean the agents' namespace.
func (g *globals) connectForNodes() (*fleet.Cluster, error) {
	return g.connectTo(cmp.Or(g.cniNamespace, *g.kubectl.Namespace))
}

func (g *globals) connectTo(agentsNamespace string) (*fleet.Cluster, error) {
	config, err := g.kubectl.ToRESTConfig()
	if err != nil {
		return nil, remedy.Wrap(err, "choose a cluster as for kubectl, with KUBECONFIG, --kubeconfig or --context")
	}
	config.UserAgent = "kubectl-istio_cni/" + version.Version
	config.WarningHandler = rest.NoWarnings{} // Pod Security's would come once for each probe
	return fleet.Connect(config, agentsNamespace)
}
