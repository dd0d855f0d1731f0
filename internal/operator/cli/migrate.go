package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/mesh-capture/istio-cni/internal/operator/config"
	"github.com/mesh-capture/istio-cni/internal/operator/migrate"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

func (a *app) migrateCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "migrate [PATH]",
		Short: "Convert Helm values or an IstioControlPlane to an IstioOperator",
		Long: `Convert Helm values or a v1alpha2 IstioControlPlane to an IstioOperator.

PATH is a file, - for standard input, or a directory, whose values.yaml and global.yaml files are merged.
With no PATH, the values are read from the cluster's istio-sidecar-injector ConfigMap.`,
		Example: `  helm get values istio-cni -n istio-system | istio-operator manifest migrate - > mesh.yaml`,
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			files, err := a.filesToMigrate(cmd.Context(), args)
			if err != nil {
				return err
			}
			if len(files) == 0 {
				a.printNotes("there is no values.yaml or global.yaml under " + args[0])
				return nil
			}
			cfg, err := migrate.Convert(files, force)
			if err != nil {
				return err
			}
			a.printWarnings(cfg.Warnings)
			return a.printYAML(cfg.Tree)
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "go on despite validation errors")
	return cmd
}

func (a *app) filesToMigrate(ctx context.Context, args []string) ([]migrate.File, error) {
	if len(args) == 0 {
		source, err := a.injectorValues(ctx)
		return []migrate.File{{Source: source}}, err
	}
	if info, err := os.Stat(args[0]); err == nil && info.IsDir() {
		return migrate.Find(args[0])
	}
	source, err := a.readFile(args[0])
	return []migrate.File{{Source: source}}, err
}

// injectorValues reads the values that a running istiod was installed with.
func (a *app) injectorValues(ctx context.Context) (config.Source, error) {
	const name = "istio-sidecar-injector"
	namespace := cmp.Or(a.namespace, a.istioNamespace)
	source := config.Source{Name: "ConfigMap " + namespace + "/" + name}
	rest, err := a.restConfig()
	if err != nil {
		return source, fmt.Errorf("%w, or name a file to convert", err)
	}
	client, err := corev1client.NewForConfig(rest)
	if err != nil {
		return source, err
	}
	configMap, err := client.ConfigMaps(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return source, remedy.Wrap(fmt.Errorf("read %s: %w", source.Name, err), "give Istio's namespace with -n, or name a file to convert")
	}
	source.Data = []byte(configMap.Data["values"])
	return source, nil
}
