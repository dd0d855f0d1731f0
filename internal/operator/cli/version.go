package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/mesh-capture/istio-cni/internal/version"
)

func (a *app) versionCommand() *cobra.Command {
	var short bool
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print the version, which is also that of the CNI it installs",
		Args:  cobra.NoArgs,
		Run: func(*cobra.Command, []string) {
			if short {
				fmt.Fprintln(a.Out, version.Version)
			} else {
				fmt.Fprintln(a.Out, "istio-operator", version.String())
			}
		},
	}
	cmd.Flags().BoolVarP(&short, "short", "s", false, "print the number alone")
	return cmd
}
