package cli

import (
	"errors"
	"net"
	"os"
	"strconv"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/mesh-capture/istio-cni/internal/logging"
	"github.com/mesh-capture/istio-cni/internal/operator/controller"
)

func (a *app) serverCommand() *cobra.Command {
	var settings controller.Settings
	var logs logging.Options
	var host string
	var port uint16
	cmd := &cobra.Command{
		Use:   "server",
		Short: "Run the controller, which reconciles the IstioOperator resources in a cluster",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if a.dryRun {
				return errors.New("the controller has no dry run; use install --dry-run")
			}
			loggers, err := logs.Open(a.Out, a.Err)
			if err != nil {
				return err
			}
			if err := settings.ReadEnvironment(os.LookupEnv); err != nil {
				return err
			}
			config, err := a.restConfig()
			if err != nil {
				return err
			}
			settings.MetricsAddress = net.JoinHostPort(host, strconv.Itoa(int(port)))
			ctrllog.SetLogger(logr.FromSlogHandler(loggers.Scope("klog").Handler()))
			klog.SetSlogLogger(loggers.Scope("klog"))
			return controller.Run(cmd.Context(), config, settings, loggers.Scope("default"))
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&settings.Force, "force", false, "reconcile resources whose values fail validation")
	flags.StringVarP(&settings.Manifests, "manifests", "d", "", "an Istio release's charts, for resources with no installPackagePath")
	flags.IntVar(&settings.Concurrency, "max-concurrent-reconciles", 1, "how many resources are worked on at once")
	flags.StringVar(&host, "monitoring-host", "0.0.0.0", "address that serves /metrics")
	flags.Uint16Var(&port, "monitoring-port", 8383, "port that serves /metrics")
	flags.StringVar(&settings.HealthAddress, "health-address", "", "address that serves /healthz and /readyz, like :8081 (default none)")
	logs.AddFlags(flags, "stdout")
	for _, name := range []string{"ctrlz_address", "ctrlz_port", "log_rotate", "log_rotate_max_age", "log_rotate_max_backups", "log_rotate_max_size"} {
		flags.String(name, "", "accepted for compatibility, with no effect")
		flags.Lookup(name).Hidden = true
	}
	return cmd
}
