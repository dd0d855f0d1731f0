//go:build bench

package bench_test

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/dataplane"
	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// BenchmarkConnect compares a captured connect() in a pod with 4,000 excluded ranges to one in a pod with none.
func BenchmarkConnect(b *testing.B) {
	const rounds, callsPerRound = 40, 100
	for _, backend := range []netfilter.Backend{netfilter.Nftables, netfilter.IptablesNFT} {
		pods := []connectPod{newConnectPod(b, backend, 0), newConnectPod(b, backend, 4000)}
		var times [2][]time.Duration
		for range rounds {
			for i, pod := range pods {
				err := pod.Do(func() error {
					for range callsPerRound {
						took, err := pod.connect()
						if err != nil {
							return err
						}
						times[i] = append(times[i], took)
					}
					return nil
				})
				if err != nil {
					b.Fatal(err)
				}
			}
		}
		b.ReportMetric(median(times[1])/median(times[0]), string(backend)+"-4000/none")
	}
	b.ReportMetric(0, "ns/op")
}

// connectPod has a bare listener on the proxy's port, so that only the kernel is timed.
type connectPod struct {
	*testnet.Namespace
	listener int
}

func newConnectPod(b *testing.B, backend netfilter.Backend, excluded int) connectPod {
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	network, err := testnet.NewNetwork(testnet.Empty(b), capture.IPv4)
	must(err)
	b.Cleanup(network.Close)
	netns, err := dataplane.Open(network.Pod.Path)
	must(err)
	defer netns.Close()
	config := testnet.Mesh(b, testnet.Settings{capture.ExcludeOutboundRanges: ranges(excluded)})
	_, err = netns.Apply(b.Context(), dataplane.Sidecar{Config: config}, dataplane.Options{Backends: []netfilter.Backend{backend}})
	must(err)
	pod := connectPod{Namespace: network.Pod}
	must(pod.Do(func() (err error) {
		pod.listener, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
		return errors.Join(err, unix.Bind(pod.listener, &unix.SockaddrInet4{Port: int(config.OutboundPort)}), unix.Listen(pod.listener, 16))
	}))
	b.Cleanup(func() { _ = unix.Close(pod.listener) })
	return pod
}

func (p connectPod) connect() (time.Duration, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	if err != nil {
		return 0, err
	}
	service := &unix.SockaddrInet4{Addr: testnet.Of(capture.IPv4).Service().As4(), Port: 80}
	start := time.Now()
	err = unix.Connect(fd, service)
	took := time.Since(start)
	if err == nil {
		var accepted int
		if accepted, _, err = unix.Accept(p.listener); err == nil {
			defer unix.Close(accepted)
		}
	}
	// A reset leaves no TIME_WAIT to slow later calls.
	return took, errors.Join(err, unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}), unix.Close(fd))
}
