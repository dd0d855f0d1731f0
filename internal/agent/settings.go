package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/repair"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/envflag"
	"github.com/mesh-capture/istio-cni/internal/logging"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
)

// Environment looks up a variable, as os.LookupEnv does.
type Environment func(name string) (string, bool)

func (e Environment) get(name string) string {
	value, _ := e(name)
	return strings.TrimSpace(value)
}

// withoutServiceLinks hides what the kubelet sets for a Service: one named monitoring gives MONITORING_PORT=tcp://...
func (e Environment) withoutServiceLinks(name string) (string, bool) {
	value, set := e(name)
	link := strings.HasSuffix(name, "_PORT") && strings.Contains(value, "://")
	return value, set && !link
}

// settings is the whole configuration. addFlags fills most of it, and resolve checks it and derives the rest.
type settings struct {
	install install.Config
	repair  repair.Config
	log     logging.Options
	// repairPods selects the pods that repair looks at.
	repairPods podcache.Options

	podName, debugAddress              string
	healthPort, metricsPort, debugPort int
	repairEnabled                      bool

	serviceAccountDir, excludeNamespaces string
	groupRead, ambient, istioOwned       bool
	inPlace, deletePods, labelPods       bool
	kubeconfigMode                       int
	entryTemplate, entryTemplateFile     string
}

var backends = []string{"auto", "iptables", "nftables"}

func (s *settings) addFlags(f *pflag.FlagSet) {
	in, r := &s.install, &s.repair
	in.Entry = netconf.New()
	f.StringVar(&in.ConfDir, "mounted-cni-net-dir", "/host/etc/cni/net.d", "the node's CNI configuration directory, as this process sees it")
	f.StringVar(&in.BinDir, "mounted-cni-bin-dir", "/host/opt/cni/bin", "the node's CNI binary directory, as this process sees it")
	f.StringVar(&in.HostConfDir, "cni-net-dir", "/etc/cni/net.d", "the CNI configuration directory, as the node sees it")
	f.StringVar(&in.HostBinDir, "cni-bin-dir", "/opt/cni/bin", "the CNI binary directory, as the node sees it")
	f.StringVar(&in.SourceDir, "cni-bin-source-dir", "/opt/cni/bin", "the programs to install")
	f.StringVar(&r.ProcDir, "mounted-proc-dir", "/host/proc", "the node's /proc, through which pods' namespaces are found")
	f.StringVar(&s.serviceAccountDir, "service-account-dir", "/var/run/secrets/kubernetes.io/serviceaccount", "holds the token and ca.crt")
	f.StringVar(&in.Entry.RunDir, "cni-agent-run-dir", netconf.DefaultRunDir, "holds the socket, kubeconfig and log; the same path on the node and here")
	f.StringVar(&in.ConfName, "cni-conf-name", "", "the file to edit, or to create when not chained (default: the one that the runtime uses)")
	f.BoolVar(&in.Chained, "chained-cni-plugin", true, "join the primary CNI's network; false writes a standalone file for Multus")
	f.BoolVar(&s.groupRead, "cni-conf-group-read", false, "create configuration files with mode 0640, not 0600")
	f.IntVar(&s.kubeconfigMode, "kubeconfig-mode", 0o600, "the kubeconfig's mode; write octal with a leading 0")
	f.StringVar(&in.CAFile, "kube-ca-file", "", "the API server's CA (default: the service account's)")
	f.BoolVar(&in.SkipTLSVerify, "skip-tls-verify", false, "trust any API server")
	f.DurationVar(&in.Poll, "poll-interval", 5*time.Second, "how often the node's files are checked when no change is signalled")

	f.StringVar(&s.excludeNamespaces, "exclude-namespaces", "", "comma list of namespaces whose pods are never captured")
	f.StringVar(&in.Entry.PodNamespace, "pod-namespace", "", "the agent's own namespace (default: the service account's)")
	f.StringVar(&in.Entry.Backend, "capture-backend", "auto", "one of "+strings.Join(backends, ", "))
	f.BoolVar(&in.Entry.NativeNftables, "native-nftables", false, "the same as --capture-backend=nftables")
	f.StringVar(&in.Entry.LookupTimeout, "pod-lookup-timeout", "", "how long the plugin keeps asking about a pod (default "+netconf.DefaultLookupTimeout.String()+")")

	f.IntVar(&s.healthPort, "health-port", 8000, "the port of /healthz and /readyz")
	f.IntVar(&s.metricsPort, "monitoring-port", 15014, "the port of /metrics; 0 turns it off")
	f.StringVar(&s.debugAddress, "ctrlz_address", "localhost", "the address of /debug/pprof; * is every address")
	f.IntVar(&s.debugPort, "ctrlz_port", 9876, "the port of /debug/pprof; 0 turns it off")
	s.log.AddFlags(f, "stdout")

	f.BoolVar(&s.repairEnabled, "repair-enabled", true, "check the node's mesh pods and send Events")
	f.BoolVar(&s.inPlace, "repair-repair-pods", false, "give a starting pod that has no capture its rules")
	f.BoolVar(&s.deletePods, "repair-delete-pods", false, "else, delete a pod that fails validation")
	f.BoolVar(&s.labelPods, "repair-label-pods", false, "else, label a pod that fails validation")
	f.BoolVar(&r.RunningPods, "repair-running-pods", false, "also give a running pod its rules, which resets its connections")
	f.DurationVar(&r.Interval, "repair-interval", 30*time.Second, "how often every mesh pod is checked")
	f.StringVar(&r.LabelKey, "repair-broken-pod-label-key", "cni.istio.io/uninitialized", "the label that label mode sets")
	f.StringVar(&r.LabelValue, "repair-broken-pod-label-value", "true", "its value")
	f.StringVar(&r.Node, "repair-node-name", "", "this node's name (default: $NODE_NAME, $KUBERNETES_NODE_NAME or the host name)")
	f.StringVar(&r.Annotation, "repair-sidecar-annotation", sidecar.Status, "only a pod with this annotation can fail validation; empty is any pod")
	f.StringVar(&r.InitContainer, "repair-init-container-name", sidecar.ValidationContainer, "the init container that validates; empty is any")
	f.IntVar(&r.ExitCode, "repair-init-container-exit-code", 126, "its exit code on failure; 0 is any")
	f.StringVar(&r.Message, "repair-init-container-termination-message", "", "its termination message on failure; empty is any")
	f.StringVar(&s.repairPods.Labels, "repair-label-selectors", "", "check only the pods with these labels")
	f.StringVar(&s.repairPods.Fields, "repair-field-selectors", "", "check only the pods with these fields")

	f.AddFlagSet(s.unusedFlags())
}

// unusedFlags are Istio's for ambient mode and for older releases.
func (s *settings) unusedFlags() *pflag.FlagSet {
	f := pflag.NewFlagSet("", pflag.ContinueOnError)
	f.BoolVar(&s.ambient, "ambient-enabled", false, "")
	f.BoolVar(&s.istioOwned, "istio-owned-cni-config", false, "")
	f.Bool("enable-ambient-detection-retry", false, "")
	f.StringVar(&s.entryTemplate, "cni-network-config", "", "")
	f.StringVar(&s.entryTemplateFile, "cni-network-config-file", "", "")
	for _, name := range []string{"ztunnel-uds-address", "istio-owned-cni-config-filename", "log-level", "kubecfg-file-name", "log-uds-address", "cni-event-address"} {
		f.String(name, "", "")
	}
	f.VisitAll(func(flag *pflag.Flag) { flag.Hidden = true })
	return f
}

func (s *settings) resolve(flags *pflag.FlagSet, env Environment) error {
	if err := envflag.Apply(flags, env.withoutServiceLinks); err != nil {
		return err
	}
	in, r := &s.install, &s.repair
	in.TokenFile = filepath.Join(s.serviceAccountDir, "token")
	in.CAFile = cmp.Or(in.CAFile, filepath.Join(s.serviceAccountDir, "ca.crt"))
	in.KubeconfigMode, in.ConfMode = fs.FileMode(s.kubeconfigMode), 0o600
	if s.groupRead {
		in.ConfMode = 0o640
	}
	if host, port := env.get("KUBERNETES_SERVICE_HOST"), env.get("KUBERNETES_SERVICE_PORT"); host != "" && port != "" {
		in.Server = cmp.Or(env.get("KUBERNETES_SERVICE_PROTOCOL"), "https") + "://" + net.JoinHostPort(strings.Trim(host, "[]"), port)
	}
	in.Entry.ExcludeNamespaces = splitList(s.excludeNamespaces)
	in.Entry.Backend = cmp.Or(strings.ToLower(strings.TrimSpace(in.Entry.Backend)), "auto")
	if in.Entry.PodNamespace == "" {
		namespace, _ := os.ReadFile(filepath.Join(s.serviceAccountDir, "namespace")) // absent outside a pod
		in.Entry.PodNamespace = strings.TrimSpace(string(namespace))
	}

	hostname, _ := os.Hostname() // an empty name is refused below
	s.podName = cmp.Or(env.get("POD_NAME"), hostname)
	r.Node = cmp.Or(r.Node, env.get("NODE_NAME"), env.get("KUBERNETES_NODE_NAME"), hostname)
	r.Excluded, r.Backend, r.RunDir = in.Entry.ExcludeNamespaces, netfilter.Backend(in.Entry.Backend), in.Entry.RunDir
	if in.Entry.NativeNftables {
		r.Backend = netfilter.Nftables
	}
	switch {
	case s.inPlace:
		r.Mode = repair.InPlace
	case s.deletePods:
		r.Mode = repair.Delete
	case s.labelPods:
		r.Mode = repair.Label
	}
	s.repairPods.Node, s.repairPods.Keys = r.Node, podcache.Keys{Annotation: r.Annotation, Label: r.LabelKey}
	s.repairPods.Labels, s.repairPods.Fields = strings.Join(splitList(s.repairPods.Labels), ","), strings.Join(splitList(s.repairPods.Fields), ",")
	return s.check()
}

// check covers what every command needs.
func (s *settings) check() error {
	var errs []error
	need := func(ok bool, flag, format string, args ...any) {
		if !ok {
			errs = append(errs, fmt.Errorf("--%s (%s): %s", flag, envflag.Name(flag), fmt.Sprintf(format, args...)))
		}
	}
	in, r := s.install, s.repair
	need(slices.Contains(backends, in.Entry.Backend), "capture-backend", "%q is not a backend; use one of %s", in.Entry.Backend, strings.Join(backends, ", "))
	need(filepath.IsAbs(in.Entry.RunDir), "cni-agent-run-dir", "%q is not an absolute path; write it like %s", in.Entry.RunDir, netconf.DefaultRunDir)
	need(in.ConfDir != "", "mounted-cni-net-dir", "it is empty; name the CNI configuration directory")
	need(in.BinDir != "", "mounted-cni-bin-dir", "it is empty; name the CNI binary directory")
	need(!strings.Contains(in.ConfName, "/") && in.ConfName != "." && in.ConfName != "..", "cni-conf-name", "%q is a path; give only the file's name", in.ConfName)
	need(s.kubeconfigMode&^0o777 == 0 && s.kubeconfigMode&0o400 != 0, "kubeconfig-mode", "%d is mode %#o, which is not a readable file's; write octal with a leading 0, like 0600", s.kubeconfigMode, s.kubeconfigMode)
	need(in.Poll > 0, "poll-interval", "%v is not positive; write it like 5s", in.Poll)
	need(r.Interval > 0, "repair-interval", "%v is not positive; write it like 30s", r.Interval)
	need(r.Node != "", "repair-node-name", "it is empty; set it from spec.nodeName")
	need(s.healthPort > 0 && s.healthPort < 1<<16, "health-port", "%d is not a port; write it like 8000", s.healthPort)
	_, err := in.Entry.Timeout()
	need(err == nil, "pod-lookup-timeout", "%q is not a positive duration; write it like 10s", in.Entry.LookupTimeout)
	_, err = labels.Parse(s.repairPods.Labels)
	need(err == nil, "repair-label-selectors", "%v; write it like app=web,tier!=db", err)
	_, err = fields.ParseSelector(s.repairPods.Fields)
	need(err == nil, "repair-field-selectors", "%v; write it like metadata.namespace!=test", err)
	if r.Mode == repair.Label {
		_, err = labels.ValidatedSelectorFromSet(labels.Set{r.LabelKey: r.LabelValue})
		need(err == nil, "repair-broken-pod-label-key", "%s=%s is not a label: %v", r.LabelKey, r.LabelValue, err)
	}
	return errors.Join(errs...)
}

// checkForAgent covers what only the agent needs, so that uninstall works under any other settings.
func (s *settings) checkForAgent() error {
	switch {
	case s.ambient:
		return errors.New("--ambient-enabled (AMBIENT_ENABLED): ambient mode is not supported, only sidecars are; set ambient.enabled=false, or keep Istio's own agent")
	case s.istioOwned:
		return errors.New("--istio-owned-cni-config (ISTIO_OWNED_CNI_CONFIG): it belongs to ambient mode, which is not supported; set istioOwnedCNIConfig=false")
	case s.install.Server == "":
		return errors.New("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set; run in a pod, or set them to the API server's address")
	}
	return nil
}

func splitList(text string) []string {
	var items []string
	for item := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == '\n' }) {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}
