// Package iptablescmd is the command line of istio-iptables.
package iptablescmd

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/mesh-capture/istio-cni/internal/iptablescmd/invocation"
	"github.com/mesh-capture/istio-cni/internal/logging/printable"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// World is what the command knows of its process.
type World struct {
	LookupEnv      func(string) (string, bool)
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	ResolvConf     string
}

// exitNotCaptured is how repair, Istio's and ours, knows a failed validation.
const exitNotCaptured = 126

// exitError is an error with an exit code other than 1.
type exitError struct {
	code int
	error
}

// Command returns istio-iptables with its subcommands.
func Command(world World) *cobra.Command {
	root := programCommand(world)
	root.Version, root.SilenceUsage, root.SilenceErrors = version.String(), true, true
	root.AddCommand(explainCommand(world), inspectCommand(world), &cobra.Command{
		Use: "version", Short: "Print the version", Args: cobra.NoArgs,
		Run: func(*cobra.Command, []string) { fmt.Fprintln(world.Stdout, "istio-iptables", version.String()) },
	})
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return remedy.Wrap(err, "`%s --help` lists the flags", cmd.CommandPath())
	})
	root.SetIn(world.Stdin)
	root.SetOut(world.Stdout)
	root.SetErr(world.Stderr)
	return root
}

// Run runs the command and returns its exit code.
func Run(ctx context.Context, args []string, world World) int {
	root := Command(world)
	root.SetArgs(append([]string{}, invocation.WithoutToolName(args)...)) // cobra reads os.Args for nil
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	printable.Fprintf(world.Stderr, "istio-iptables: %v\n", err)
	exit := exitError{code: 1}
	errors.As(err, &exit)
	return exit.code
}
