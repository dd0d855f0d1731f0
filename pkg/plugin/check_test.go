package plugin

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

var (
	plain     = func(p *corev1.Pod) { p.Annotations, p.Spec.Containers = nil, p.Spec.Containers[:1] }
	gateway   = func(p *corev1.Pod) { p.Spec.Containers[1].Args = []string{"proxy", "router"} }
	dualStack = func(p *corev1.Pod) {
		p.Spec.Containers[1].Env = []corev1.EnvVar{{Name: "ISTIO_DUAL_STACK", Value: "true"}}
	}
	listsInit = annotated(sidecar.Status, `{"initContainers":["istio-init"]}`)
	hasInit   = func(p *corev1.Pod) {
		listsInit(p)
		p.Spec.InitContainers[0].Name = sidecar.InitContainer
	}
)

func TestARestartOfCRIOKeepsEveryPodAndNeedsNothing(t *testing.T) {
	n := newCRIO(t).start()
	pods := map[string]*sandbox{}
	for name, tc := range map[string]struct {
		before podEdit
		// after is a patch of the running pod's metadata.
		after string
	}{
		"an exclusion was added":      {annotated("note", ""), `"annotations":{"` + sidecar.ExcludeOutboundPorts + `":"80"}`},
		"a value was made invalid":    {annotated("note", ""), `"annotations":{"` + sidecar.ExcludeOutboundPorts + `":"http"}`},
		"the mode was changed":        {annotated("note", ""), `"annotations":{"` + sidecar.InterceptionMode + `":"TPROXY"}`},
		"inbound was turned on":       {annotated(sidecar.IncludeInboundPorts, ""), `"annotations":{"` + sidecar.IncludeInboundPorts + `":"*"}`},
		"the mode was NONE":           {annotated(sidecar.InterceptionMode, "NONE"), `"annotations":{"` + sidecar.InterceptionMode + `":null}`},
		"an opt-out label is removed": {labelled(sidecar.Inject, "false"), `"labels":{"` + sidecar.Inject + `":null}`},
		"a gateway":                   {gateway, ""},
		"istio-init is yet to run":    {hasInit, ""},
	} {
		direct, behindMultus := n.create(tc.before), n.create(tc.before)
		behindMultus.sent = nil
		pods[name], pods[name+", behind Multus"] = n.setUp(direct), n.setUp(behindMultus)
		n.edit(direct, "%s", tc.after)
		n.edit(behindMultus, "%s", tc.after)
	}
	pods["a plain pod"] = n.setUp(n.create(plain))
	pods["the last release's"] = n.setUp(n.create()).withoutNote()
	if links := pods["a plain pod"].Run("", "ip", "link"); strings.Contains(links, "alias") {
		t.Errorf("a plain pod was touched:\n%s", links)
	}

	// Whatever CHECK might turn to now hangs, and keeps a record of being asked.
	n.hangAgent()
	n.hang(func(*http.Request) bool { return true })
	for _, name := range []string{"", "-save", "-restore", "-nft", "-nft-save", "-nft-restore", "-legacy", "-legacy-save", "-legacy-restore"} {
		n.Write("hung/iptables"+name, "#!/bin/sh\necho $0 >>"+n.Path("started")+"\nexec sleep 20\n")
	}
	for _, s := range pods {
		lock, err := os.Open(s.Pod.Path)
		n.Must(err)
		defer lock.Close()
		n.Must(unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	}
	t.Setenv("PATH", n.Path("hung")+":"+os.Getenv("PATH"))

	n.restart()
	for name, s := range pods {
		before := n.lookups(s)
		n.wantKept(name, s)
		n.Must(n.cni.TearDownPod(n.network(s)))
		if n.lookups(s) != before {
			t.Errorf("%s: the API server was asked", name)
		}
	}
	if started := n.Read("started"); started != "" {
		t.Errorf("these programs were started:\n%s", started)
	}
}

func TestCheckFailsOnceTrafficSkipsTheProxy(t *testing.T) {
	n := newCRIO(t).start()
	// The plugin takes the first backend whose programs the host has.
	legacy := t.TempDir()
	for _, name := range []string{"iptables-legacy", "ip6tables-legacy"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			n.Must(os.Symlink(testenv.Program(t, name+suffix), filepath.Join(legacy, name+suffix)))
		}
	}
	usual := os.Getenv("PATH")
	for _, backend := range []struct {
		name, path string
		// These empty one chain of a table. They have TABLE and CHAIN in them.
		flush4, flush6 string
	}{
		{"iptables-nft", "/usr/sbin:/sbin", "iptables-nft -t TABLE -F CHAIN", "ip6tables-nft -t TABLE -F CHAIN"},
		{"iptables-legacy", legacy, "iptables-legacy -t TABLE -F CHAIN", "ip6tables-legacy -t TABLE -F CHAIN"},
		{"nftables", t.TempDir(), "nft flush chain ip istio-proxy-TABLE CHAIN", "nft flush chain ip6 istio-proxy-TABLE CHAIN"},
	} {
		setUp := func(s *sandbox) *sandbox {
			n.Must(os.RemoveAll(n.Path("run/" + netconf.BackendsFile))) // where the node remembers the ones that failed
			t.Setenv("PATH", backend.path)
			defer t.Setenv("PATH", usual)
			return n.setUp(s)
		}
		flush := func(s *sandbox, command, table, chain string) {
			s.run(strings.NewReplacer("TABLE", table, "CHAIN", chain).Replace(command))
		}
		s := setUp(n.createWith([]capture.Family{capture.IPv4, capture.IPv6}, dualStack))
		s.WantCaptured(true)
		flush(s, backend.flush6, "nat", "ISTIO_IN_REDIRECT")
		n.wantLost(backend.name, s, "inbound IPv6")
		flush(s, backend.flush4, "nat", "ISTIO_REDIRECT")
		n.wantLost(backend.name, s, "outbound IPv4, inbound IPv6")
		flush(s, backend.flush4, "nat", "PREROUTING")
		flush(s, backend.flush6, "nat", "ISTIO_OUTPUT")
		n.wantLost(backend.name, s, "outbound IPv4, inbound IPv4, outbound IPv6, inbound IPv6")
		s.WantCaptured(false)

		s = setUp(n.create(annotated(sidecar.InterceptionMode, "TPROXY")))
		flush(s, backend.flush4, "mangle", "ISTIO_INBOUND")
		n.wantLost(backend.name+" with TPROXY", s, "inbound IPv4")

		s = setUp(n.createWith([]capture.Family{capture.IPv6}))
		flush(s, backend.flush4, "nat", "OUTPUT")
		n.wantKept(backend.name+", where an IPv6-only pod lost IPv4 rules", s)
		s.WantCaptured(true)
	}

	s := n.setUp(n.create())
	s.run("iptables-nft -t nat -I ISTIO_OUTPUT -p tcp --dport 3306 -j RETURN")
	n.wantKept("a rule was added by hand", s)
	s.run("nft flush ruleset")
	n.edit(s, `"labels":{%q:"false"}`, sidecar.Inject)
	n.hangAgent()
	n.hang(func(*http.Request) bool { return true })
	n.restart()
	n.wantLost("nothing is left, and the pod cannot be looked up", s, "outbound IPv4, inbound IPv4")
	n.Must(n.cni.TearDownPod(n.network(s)))
}

func TestCheckOfAPodThatAnotherPluginAdded(t *testing.T) {
	n := newCRIO(t).start()
	added := func(edits ...podEdit) *sandbox { return n.setUp(n.create(edits...)).withoutNote() }

	byIstio := added()
	byIstio.run("nft flush ruleset; iptables-legacy-restore <../iptables/testdata/other-layout.rules")
	n.wantKept("iptables rules laid out as Istio's are", byIstio)
	byIstio.run("iptables-legacy -t nat -F ISTIO_INBOUND")
	n.wantLost("half of them", byIstio, "inbound IPv4")
	byIstio.run("iptables-legacy -t nat -F; iptables-legacy -t nat -X")
	n.wantLost("none of them", byIstio, "outbound IPv4, inbound IPv4")

	native := added()
	native.run(`nft 'flush ruleset; add table inet istio-proxy-nat; add chain inet istio-proxy-nat output { type nat hook output priority -100; };
		add rule inet istio-proxy-nat output meta skuid != 1337 meta l4proto tcp redirect to :15001'`)
	n.wantKept("nftables tables named as Istio's are", native)

	outboundOnly := added(annotated(sidecar.IncludeInboundPorts, ""))
	n.edit(outboundOnly, `"annotations":{%q:null}`, sidecar.IncludeInboundPorts)
	n.wantKept("inbound was turned on later", outboundOnly)

	skipped := added(annotated(sidecar.Inject, "false"))
	n.edit(skipped, `"annotations":{%q:null}`, sidecar.Inject)
	n.wantKept("an opt-out was removed later", skipped)

	relabelled := added(labelled(sidecar.Inject, "false"))
	n.edit(relabelled, `"labels":{%q:null}`, sidecar.Inject)
	n.Write(agentapi.OptedOutFile("run", string(relabelled.pod.UID)), "")
	n.wantKept("repair had seen the label that was removed", relabelled)

	n.hangAgent()
	n.wantLost("the API server answers in the agent's place", byIstio, "outbound IPv4, inbound IPv4")
	n.hang(func(*http.Request) bool { return true })
	n.wantKept("neither answers", byIstio)
}

func TestSomeoneElsesAliasOfLoopbackIsKept(t *testing.T) {
	r := newRuntime(t, nil)
	r.Run("", "ip", "link", "set", "lo", "alias", "theirs")
	r.wantOK("ADD")
	r.wantOK("CHECK")
	if lo := r.Run("", "ip", "link", "show", "lo"); !strings.Contains(lo, "alias theirs") {
		t.Errorf("lo is now %s", lo)
	}
}
