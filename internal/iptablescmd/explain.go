package iptablescmd

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/mesh-capture/istio-cni/internal/iptablescmd/explain"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

type explainFlags struct {
	options               explain.Options
	files, podIPs         []string
	output                outputFormat
	rules, native, strict bool

	to, link string
	inbound  uint16
	uid, gid uint32
	udp      bool
}

func explainCommand(world World) *cobra.Command {
	var f explainFlags
	cmd := &cobra.Command{
		Use:   "explain -f FILE",
		Short: "Say what the plugin would do with the pods in a manifest",
		Long:  "Says whether the plugin would capture each pod in a manifest, what of its traffic, and why.\nNeeds no cluster and no root. Exits 1 if a pod has a bad annotation.",
		Example: "  istio-iptables explain -f deployment.yaml --injected\n" +
			"  kubectl get pod web -o yaml | istio-iptables explain -f - --to 10.96.0.7:5432",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Flags(), world) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringArrayVarP(&f.files, "filename", "f", nil, "a manifest, in YAML or JSON; - is stdin (repeatable)")
	flags.BoolVar(&f.options.Injected, "injected", false, "treat each pod as istiod will have left it")
	flags.BoolVar(&f.rules, "rules", false, "print the rules too")
	flags.BoolVar(&f.native, "native-nftables", false, "with --rules, in nft's syntax")
	flags.StringVar(&f.to, "to", "", "trace an outbound connection to ADDRESS:PORT")
	flags.Uint16Var(&f.inbound, "inbound", 0, "trace an inbound connection to this port")
	flags.Uint32Var(&f.uid, "uid", 0, "with --to, the sender's UID (default: the application container's)")
	flags.Uint32Var(&f.gid, "gid", 0, "with --to, the sender's GID (default: the application container's)")
	flags.BoolVar(&f.udp, "udp", false, "trace UDP rather than TCP")
	flags.StringVar(&f.link, "interface", "", "the interface that the traced connection uses (default eth0)")
	flags.StringSliceVar(&f.podIPs, "pod-ip", nil, "the pod's addresses (default: those in its status)")
	flags.StringVarP(&f.options.Namespace, "namespace", "n", "default", "the namespace of a manifest that names none")
	flags.StringSliceVar(&f.options.ExcludeNamespaces, "exclude-namespaces", []string{"kube-system"}, "the chart's excludeNamespaces")
	flags.BoolVar(&f.strict, "strict", false, "exit 1 on a warning too")
	f.output.addFlag(flags)
	return cmd
}

func (f *explainFlags) run(flags *pflag.FlagSet, world World) error {
	if err := f.complete(flags); err != nil {
		return err
	}
	var reports []explain.Report
	var bad, doubtful int
	for _, file := range f.files {
		subjects, err := explain.ReadFile(file, world.Stdin)
		if err != nil {
			return err
		}
		for _, subject := range subjects {
			report := explain.Explain(subject, f.options)
			reports, bad, doubtful = append(reports, report), bad+len(report.Errors), doubtful+len(report.Warnings)
		}
	}
	err := f.output.print(world.Stdout, reportList(reports))
	switch {
	case err != nil:
		return err
	case bad > 0:
		return fmt.Errorf("bad settings: %d; a mesh pod that has one will not start", bad)
	case f.strict && doubtful > 0:
		return fmt.Errorf("warnings: %d, and --strict was given", doubtful)
	}
	return nil
}

// complete turns the flags into options.
func (f *explainFlags) complete(flags *pflag.FlagSet) (err error) {
	if len(f.files) == 0 {
		return errors.New("no manifest was named; write -f FILE, or -f - for stdin")
	}
	for i, name := range f.options.ExcludeNamespaces {
		f.options.ExcludeNamespaces[i] = strings.TrimSpace(name)
	}
	for text := range strings.FieldsSeq(strings.Join(f.podIPs, " ")) {
		addr, err := netip.ParseAddr(text)
		if err != nil {
			return fmt.Errorf("--pod-ip: %q is not an IP address; write it like 10.244.1.7", text)
		}
		f.options.Addrs = append(f.options.Addrs, addr.Unmap())
	}
	if f.rules {
		f.options.RulesText = func(rules capture.Ruleset) []byte { return rulesText(rules, f.native) }
	}
	f.options.Connection, err = f.connection(flags)
	return err
}

func (f *explainFlags) connection(flags *pflag.FlagSet) (*explain.Connection, error) {
	c := &explain.Connection{Inbound: flags.Changed("inbound"), UDP: f.udp, Interface: strings.TrimSpace(f.link)}
	if flags.Changed("uid") {
		c.UID = new(int64(f.uid))
	}
	if flags.Changed("gid") {
		c.GID = new(int64(f.gid))
	}
	switch outbound := flags.Changed("to"); {
	case outbound && c.Inbound:
		return nil, errors.New("--to and --inbound each trace one connection; give only one of them")
	case outbound:
		to, err := netip.ParseAddrPort(strings.TrimSpace(f.to))
		if err != nil || to.Port() == 0 {
			return nil, fmt.Errorf("--to: %q is not an IP address and port; write it like 10.96.0.7:80 or [fd00::7]:80", f.to)
		}
		c.To = netip.AddrPortFrom(to.Addr().WithZone("").Unmap(), to.Port())
	case c.UID != nil || c.GID != nil:
		return nil, errors.New("--uid and --gid describe an outbound connection; add --to ADDRESS:PORT")
	case c.Inbound && f.inbound == 0:
		return nil, fmt.Errorf("--inbound: 0 is not a port from 1 to %d; write it like 8080", math.MaxUint16)
	case c.Inbound:
		c.To = netip.AddrPortFrom(netip.Addr{}, f.inbound)
	case c.UDP || c.Interface != "":
		return nil, errors.New("--udp and --interface describe a connection; add --to ADDRESS:PORT or --inbound PORT")
	default:
		return nil, nil
	}
	return c, nil
}

type reportList []explain.Report

func (l reportList) Print(w io.Writer) error {
	for i, report := range l {
		if i > 0 {
			fmt.Fprintln(w)
		}
		if err := report.Print(w); err != nil {
			return err
		}
	}
	return nil
}
