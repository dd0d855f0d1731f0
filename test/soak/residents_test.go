//go:build soak

package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
	"github.com/mesh-capture/istio-cni/internal/testutil/testztunnel"
)

const (
	modeLabel = "istio.io/dataplane-mode"
	// ambientNamespace always has the label, and flippedNamespace has it now and then.
	ambientNamespace = "ambient"
	flippedNamespace = "flipped"
)

// The node's addresses, and the sources that ambient mode gives to probes, by family.
var (
	nodeAddresses = []string{testnode.IP4, testnode.IP6}
	probeSources  = []string{"169.254.7.127", "fd16:9254:7127:1337:ffff:ffff:ffff:ffff"}
)

// A resident is a pod that runs for the whole test. The kubelet probes it every second, unless it has a sidecar.
type resident struct {
	*corev1.Pod
	// pid is that of its sandbox, in the node, and netns the path of its network namespace.
	pid, netns string
	hasSidecar bool
	flushed    spans
	// lastRestore is nil until its rules have been flushed and restored.
	lastRestore atomic.Pointer[restore]
	// failedInFlushes counts the probes that failed while the node's firewall was flushed.
	failedInFlushes int
}

type residents struct {
	// captured are always in the mesh, and outside never are.
	captured, outside []*resident
	// The labels of the rest are flipped. Between two flips only leaver is in the mesh.
	joiner, leaver *resident
	neighbours     []*resident
}

func (r residents) all() []*resident {
	return slices.Concat(r.captured, r.outside, r.neighbours, []*resident{r.joiner, r.leaver})
}

func withoutSidecars(pods []*resident) []*resident {
	return slices.DeleteFunc(slices.Clone(pods), func(pod *resident) bool { return pod.hasSidecar })
}

func (r residents) isOutside(pod *resident) bool { return slices.Contains(r.outside, pod) }

func (r residents) probed() []*resident { return withoutSidecars(r.all()) }

// enrolled returns those that are in ambient mode while no label is flipped.
func (r residents) enrolled() []*resident { return append(withoutSidecars(r.captured), r.leaver) }

func probedPod(namespace, name string) *corev1.Pod {
	pod := testnode.Probed(testnode.PlainPod(name))
	pod.Namespace = namespace
	return pod
}

func (s *soak) startResidents(t *testing.T) {
	for _, namespace := range []string{ambientNamespace, flippedNamespace} {
		s.Kubectl(t, "create", "namespace", namespace)
		testnode.Eventually(t, "the service account of namespace "+namespace, func() error {
			_, err := s.Client.CoreV1().ServiceAccounts(namespace).Get(t.Context(), "default", metav1.GetOptions{})
			return err
		})
	}
	s.labelNamespace(t, ambientNamespace, "ambient")

	create := func(pod *corev1.Pod) *resident {
		return &resident{Pod: s.Create(t, pod), hasSidecar: len(pod.Spec.Containers) > 1}
	}
	optedOut := probedPod(flippedNamespace, "resident-opted-out")
	optedOut.Labels = map[string]string{modeLabel: "none"}
	s.residents = residents{
		captured: []*resident{
			create(testnode.AmbientPod("resident-ambient")),
			create(testnode.WithProxyEnv(testnode.SidecarPod("resident-sidecar"), "ISTIO_DUAL_STACK", "true")),
			create(probedPod(ambientNamespace, "resident-by-namespace")),
		},
		outside:    []*resident{create(probedPod(metav1.NamespaceDefault, "resident-plain")), create(optedOut)},
		joiner:     create(probedPod(metav1.NamespaceDefault, "resident-joiner")),
		leaver:     create(probedPod(ambientNamespace, "resident-leaver")),
		neighbours: []*resident{create(probedPod(flippedNamespace, "resident-one")), create(probedPod(flippedNamespace, "resident-two"))},
	}
	for _, pod := range s.residents.all() {
		pod.Pod = s.WaitReady(t, pod.Pod)
		pod.pid = s.PID(t, pod.Pod, "")
		pod.netns = s.ProcDir(pod.pid) + "/ns/net"
	}
}

func dialFrom(netns, host, port string) (conn net.Conn, err error) {
	err = ns.WithNetNSPath(netns, func(ns.NetNS) error {
		conn, err = net.DialTimeout("tcp", net.JoinHostPort(host, port), 5*time.Second)
		return err
	})
	return conn, err
}

// ask connects once from a network namespace, and returns who answered.
func ask(netns, host, port string) (string, error) {
	conn, err := dialFrom(netns, host, port)
	if err != nil {
		return "", err
	}
	return readAnswer(conn)
}

func readAnswer(conn net.Conn) (string, error) {
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(5 * time.Second)); err != nil {
		return "", err
	}
	answer, err := io.ReadAll(conn)
	return string(answer), err
}

// callOut connects from the pod to the listener on the node.
func (r *resident) callOut(family int) (string, error) {
	return ask(r.netns, nodeAddresses[family], "8080")
}

// isRedirected reports whether the pod's connections go to a proxy's port in both families. One that is
// refused there, because ztunnel is restarting, has not escaped.
func (r *resident) isRedirected() bool {
	for family := range nodeAddresses {
		answer, err := r.callOut(family)
		if !errors.Is(err, syscall.ECONNREFUSED) && (answer == "" || answer == testnode.Outside) {
			return false
		}
	}
	return true
}

// isProbeExempt connects from the node as the kubelet does. It reports whether the application answered, with
// no proxy in between, and saw the source that exempts probes.
func (s *soak) isProbeExempt(pod *resident, family int) bool {
	answer, _ := ask(s.ProcDir("1")+"/ns/net", pod.Status.PodIPs[family].IP, "7070") // a failure has no answer
	return answer == "app called by "+probeSources[family]
}

// A state is whether a pod without a sidecar is in the mesh.
type state string

const (
	enrolled state = "enrolled"
	released state = "released"
)

// waitForState waits until traffic in both directions and families, ztunnel's listener, the exemption of probes
// and the annotation all agree.
func (s *soak) waitForState(t *testing.T, pod *resident, want state) {
	t.Helper()
	testnode.Eventually(t, fmt.Sprintf("pod %s to be %s", pod.Name, want), func() error { return s.checkState(pod, want) })
}

func (s *soak) checkState(pod *resident, want state) error {
	inMesh := want == enrolled
	now, err := s.Client.CoreV1().Pods(pod.Namespace).Get(s.ctx, pod.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if value := now.Annotations["ambient.istio.io/redirection"]; inMesh && value != "enabled" || !inMesh && value != "" {
		return fmt.Errorf("its annotation is %q", value)
	}
	for family, node := range nodeAddresses {
		address := pod.Status.PodIPs[family].IP
		wantOut, wantIn := testnode.Outside, testnode.App
		if inMesh {
			wantOut = fmt.Sprint(testztunnel.Outbound, " ", net.JoinHostPort(node, "8080"), " ", wantOut)
			wantIn = fmt.Sprint(testztunnel.Inbound, " ", net.JoinHostPort(address, "8080"), " ", wantIn)
		}
		if got, err := pod.callOut(family); got != wantOut {
			return errors.Join(fmt.Errorf("the answer from %s is %q", node, got), err)
		}
		if caller := s.residents.outside[0]; caller != pod {
			if got, err := ask(caller.netns, address, "8080"); got != wantIn {
				return errors.Join(fmt.Errorf("the answer at %s is %q", address, got), err)
			}
		}
		if exempt := s.isProbeExempt(pod, family); exempt != inMesh {
			return fmt.Errorf("probes of %s are exempt: %v", address, exempt)
		}
	}
	tunnel, err := dialFrom(pod.netns, "127.0.0.1", "15008")
	if err == nil {
		tunnel.Close()
	}
	if listens := err == nil; listens != inMesh {
		return fmt.Errorf("ztunnel listens in it: %v", listens)
	}
	return nil
}

// watchResidents connects from each resident whose labels stay as they are, four times a second, until stop is called.
func (s *soak) watchResidents(t *testing.T) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var watchers sync.WaitGroup
	watch := func(pod *resident, judge func(began time.Time, from netip.AddrPort, answer string, err error)) {
		watchers.Go(func() {
			for round := 0; ctx.Err() == nil; round++ {
				began := time.Now()
				var from netip.AddrPort
				var answer string
				conn, err := dialFrom(pod.netns, nodeAddresses[round%len(nodeAddresses)], "8080")
				if err == nil {
					from = conn.LocalAddr().(*net.TCPAddr).AddrPort()
					answer, err = readAnswer(conn)
				}
				judge(began, from, answer, err)
				time.Sleep(250 * time.Millisecond)
			}
		})
	}
	for _, pod := range s.residents.captured {
		watch(pod, func(began time.Time, from netip.AddrPort, answer string, _ error) {
			s.count(evidenceSection, "connections from running mesh pods", 1)
			switch {
			case answer != testnode.Outside:
			case pod.flushed.during(began, time.Now()) > 0:
				s.count(flushesSection, "connections that escaped from a flushed pod", 1)
			default:
				s.broke(escaped, "%s from %v at %s, %s", pod.Name, from, began.Format(time.StampMilli), pod.lastRestore.Load().explain(began, from))
			}
		})
	}
	for _, pod := range s.residents.outside {
		watch(pod, func(began time.Time, _ netip.AddrPort, answer string, err error) {
			if errors.Is(err, syscall.ECONNREFUSED) || strings.HasPrefix(answer, string(testztunnel.Outbound)) {
				s.broke(plainCaptured, "%s at %s", pod.Name, began.Format(time.StampMilli))
			}
		})
	}
	return func() {
		cancel()
		watchers.Wait()
	}
}
