// Package cli is the istio-operator command line.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/mesh-capture/istio-cni/internal/logging/printable"
	"github.com/mesh-capture/istio-cni/internal/operator/api"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/internal/suggest"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// Streams are the process's connections to its user.
type Streams struct {
	In       io.Reader
	Out, Err io.Writer
	Getenv   func(string) string
}

// app is what every command shares: the streams and the global flags.
type app struct {
	Streams
	interrupted <-chan struct{}

	kubeconfig, context       string
	namespace, istioNamespace string
	dryRun                    bool
}

const (
	exitFailure = 1
	exitUsage   = 64
)

// exitError carries an exit code. With no error inside, nothing is printed.
type exitError struct {
	code int
	err  error
}

func (e exitError) Error() string { return fmt.Sprint(e.err) }
func (e exitError) Unwrap() error { return e.err }

// exit makes a command end with this code. err may be nil.
func exit(code int, err error) error { return exitError{code, err} }

// Run runs the command that args name and returns the exit code.
func Run(ctx context.Context, args []string, streams Streams) int {
	root := Command(ctx, streams)
	root.SetArgs(append([]string{}, args...))
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	coded := exitError{exitFailure, err}
	if errors.As(err, &coded) && coded.err == nil {
		return coded.code
	}
	if text := printable.Error(err); strings.Contains(text, "\n") {
		fmt.Fprintln(streams.Err, "Error:\n  "+strings.ReplaceAll(text, "\n", "\n  "))
	} else {
		fmt.Fprintln(streams.Err, "Error:", text)
	}
	return coded.code
}

// Command returns istio-operator with its subcommands. The end of ctx interrupts the reading of input.
func Command(ctx context.Context, streams Streams) *cobra.Command {
	a := &app{Streams: streams, interrupted: ctx.Done()}
	root := group("istio-operator", "Install and manage the mesh's traffic capture from an IstioOperator resource")
	root.Example = `  istio-operator install --set profile=cni
  istio-operator manifest generate -f mesh.yaml`
	root.Version = version.String()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetIn(a.In)
	root.SetOut(a.Out)
	root.SetErr(a.Err)
	root.SetFlagErrorFunc(flagError)

	flags := root.PersistentFlags()
	flags.StringVarP(&a.kubeconfig, "kubeconfig", "c", "", "the kubeconfig file (default $KUBECONFIG, then ~/.kube/config)")
	flags.StringVar(&a.context, "context", "", "the kubeconfig context")
	flags.StringVarP(&a.namespace, "namespace", "n", "", "the namespace to look in")
	flags.StringVarP(&a.istioNamespace, "istioNamespace", "i", api.DefaultNamespace, "the control plane's namespace")
	flags.BoolVar(&a.dryRun, "dry-run", false, "show what would be done and write nothing")

	manifest := group("manifest", "Generate, compare and convert manifests")
	manifest.AddCommand(a.generateCommand(), a.diffCommand(), a.migrateCommand(), a.translateCommand(), a.valuesCommand())
	root.AddCommand(manifest, a.profileCommand(), a.validateCommand(), a.injectCommand(), a.versionCommand())
	a.addClusterCommands(root, manifest)
	return root
}

// group returns a command that only holds others.
func group(use, short string) *cobra.Command {
	return &cobra.Command{
		Use:                        use,
		Short:                      short,
		SuggestionsMinimumDistance: 2,
		Args:                       cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return cmd.Help()
			}
			return unknownCommand(cmd, args[0])
		},
	}
}

func unknownCommand(parent *cobra.Command, name string) error {
	hint := "see " + parent.CommandPath() + " --help"
	if near := parent.SuggestionsFor(name); len(near) > 0 {
		hint = fmt.Sprintf("did you mean %q?", near[0])
	}
	return exit(exitUsage, fmt.Errorf("unknown command %q; %s", name, hint))
}

func flagError(cmd *cobra.Command, err error) error {
	// The flag may be that of a misspelt command, which is the better thing to report.
	if args := cmd.Flags().Args(); cmd.HasSubCommands() && len(args) > 0 {
		return unknownCommand(cmd, args[0])
	}
	hint := "see " + cmd.CommandPath() + " --help"
	var unknown *pflag.NotExistError
	if errors.As(err, &unknown) && unknown.GetSpecifiedShortnames() == "" {
		var names []string
		cmd.Flags().VisitAll(func(flag *pflag.Flag) { names = append(names, flag.Name) })
		if nearest, ok := suggest.Nearest(unknown.GetSpecifiedName(), names); ok {
			hint = "did you mean --" + nearest + "?"
		}
	}
	return exit(exitUsage, remedy.Wrap(err, "%s", hint))
}

// restConfig finds the cluster as kubectl does, or from inside a pod.
func (a *app) restConfig() (*rest.Config, error) {
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: a.kubeconfig, Precedence: filepath.SplitList(a.Getenv("KUBECONFIG"))}
	if home := a.Getenv("HOME"); len(rules.Precedence) == 0 && home != "" {
		rules.Precedence = []string{filepath.Join(home, ".kube", "config")}
	}
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: a.context}).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("no cluster is configured; pass --kubeconfig or set KUBECONFIG")
	} else if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	config.UserAgent = "istio-operator/" + version.Version
	return config, nil
}
