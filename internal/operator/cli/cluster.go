package cli

import "github.com/spf13/cobra"

func (a *app) addClusterCommands(_, _ *cobra.Command) {}
