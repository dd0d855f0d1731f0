// Package agent is the install-cni program: its settings, its commands, and the list of parts that make
// up the running agent (run.go). The parts themselves, such as the installer, the pod cache and repair,
// are in the packages below it.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"github.com/mesh-capture/istio-cni/internal/agent/enrol"
	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/agent/repair"
	"github.com/mesh-capture/istio-cni/internal/agent/taint"
	"github.com/mesh-capture/istio-cni/internal/logging/printable"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// Command returns install-cni with its subcommands.
func Command(env Environment) *cobra.Command {
	var s settings
	root := &cobra.Command{
		Use:   "install-cni",
		Short: "Keep the istio-cni plugin installed on this node, and its mesh pods captured",
		Long: "Keep the istio-cni plugin installed on this node, and its mesh pods captured.\n\n" +
			"You can set a flag with an environment variable: --poll-interval is POLL_INTERVAL.\n" +
			"The flags with an underscore in their name have none.",
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := s.resolveForAgent(cmd.Flags(), env); err != nil {
				return err
			}
			loggers, err := s.log.Open(cmd.OutOrStdout(), cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			return run(cmd.Context(), s, loggers, limitMemoryUse(env))
		},
	}
	s.addFlags(root.PersistentFlags())
	root.AddCommand(unenrolCommand(&s, env))
	root.AddCommand(uninstallCommand(&s, env), untaintCommand(&s, env), doctorCommand(&s, env), statusCommand(&s, env), precheckCommand(&s, env), &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run:   func(cmd *cobra.Command, _ []string) { fmt.Fprintln(cmd.OutOrStdout(), version.String()) },
	})
	return root
}

func uninstallCommand(s *settings, env Environment) *cobra.Command {
	var purge bool
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Take the plugin's entry and credential off this node",
		Long: "Take the plugin's entry and credential off this node, leaving the primary CNI's files as they were.\n" +
			"In ambient mode it also releases the node's pods, and needs the API server only for their annotations.\n" +
			"An agent that is running installs nothing more until it is restarted.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := s.resolve(cmd.Root().PersistentFlags(), env); err != nil {
				return err
			}
			lock, err := install.LockForUninstall(cmd.Context(), s.install)
			if err != nil {
				return err
			}
			defer lock.Close()
			out := cmd.OutOrStdout()
			if err := install.Uninstall(s.install, purge, func(what string) { printable.Fprintln(out, what) }); err != nil {
				return err
			}
			if s.ambient.enabled {
				kube.RouteLogs(slog.New(slog.DiscardHandler))
				agent := enrol.Agent{NodeName: s.nodeName, ProcDir: s.procDir, Client: kube.New(s.install.Server, s.install.Credential), Log: slog.New(slog.DiscardHandler)}
				if err := enrol.ReleaseNode(cmd.Context(), s.ambient.config, agent); err != nil {
					return fmt.Errorf("istio-cni is out of this node's CNI configuration, but releasing its ambient pods fell short: %w", err)
				}
				fmt.Fprintln(out, "no pod of this node is enrolled in ambient mode")
			}
			if purge {
				if err := repair.Purge(s.runDir()); err != nil {
					return err
				}
			}
			fmt.Fprintln(out, "istio-cni is not in this node's CNI configuration")
			return nil
		},
	}
	cmd.Flags().BoolVar(&purge, "purge", false, "also remove the plugin's binary and log; runtimes need the binary to delete the pods that it added, so use it only when none of those is left")
	return cmd
}

func untaintCommand(s *settings, env Environment) *cobra.Command {
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "untaint",
		Short: "Take the start-up taint off every node",
		Long: "Take the taint that --startup-taint names off every node of the cluster. The chart runs this in a Job\n" +
			"once it is uninstalled or the taint is turned off. While the taint is on, it changes nothing.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := s.resolveForAgent(cmd.Root().PersistentFlags(), env); err != nil {
				return err
			}
			if s.taint.key == "" {
				return remedy.New("--startup-taint (STARTUP_TAINT): it is empty", "name the taint's key, like "+taint.DefaultKey)
			}
			if timeout <= 0 {
				return remedy.New(fmt.Sprintf("--timeout: %v is not positive", timeout), "write it like 90s")
			}
			kube.RouteLogs(slog.New(slog.DiscardHandler)) // the error has the failure that lasted
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
			defer cancel()
			out := cmd.OutOrStdout()
			untainted, err := taint.Sweep(ctx, kube.New(s.install.Server, s.install.Credential), s.taint.key)
			for _, node := range untainted {
				fmt.Fprintln(out, "untainted node", node)
			}
			switch {
			case errors.Is(err, taint.ErrInUse):
				printable.Fprintf(out, "nothing was changed: %v\n", err)
			case err != nil:
				return err
			default:
				fmt.Fprintln(out, "no node has the taint", s.taint.key)
			}
			return nil
		},
	}
	cmd.Flags().DurationVar(&timeout, "timeout", 90*time.Second, "how long to keep trying")
	return cmd
}
