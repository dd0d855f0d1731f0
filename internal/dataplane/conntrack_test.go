package dataplane

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// link is both ends of one open connection.
type link struct{ client, server net.Conn }

// exchange sends a message each way, with the chosen end speaking first.
func (l link) exchange(serverFirst bool) error {
	from, to := l.client, l.server
	if serverFirst {
		from, to = to, from
	}
	deadline := time.Now().Add(10 * time.Second)
	for range 2 {
		_, writeErr := from.Write([]byte("hello"))
		deadlineErr := to.SetReadDeadline(deadline)
		if _, err := io.ReadFull(to, make([]byte, len("hello"))); errors.Join(writeErr, deadlineErr, err) != nil {
			return fmt.Errorf("%v to %v: %w", l.client.LocalAddr(), l.client.RemoteAddr(), errors.Join(writeErr, deadlineErr, err))
		}
		from, to = to, from
	}
	return nil
}

// openLinks opens one connection into the pod and one out of it, in each family. The listeners take both
// families, so the pod's end of an inbound IPv4 connection is an IPv6 socket.
func (p pod) openLinks() (links []link) {
	p.t.Helper()
	for _, family := range p.Families {
		a := testnet.Of(family)
		for _, way := range []struct {
			from, to *testnet.Namespace
			addr     netip.Addr
		}{{p.Peer, p.Pod, a.Pod}, {p.Pod, p.Peer, a.Peer}} {
			var l link
			var listener net.Listener
			err := way.to.Do(func() (err error) { listener, err = net.Listen("tcp", ":0"); return err })
			if err == nil {
				err = way.from.Do(func() (err error) {
					l.client, err = net.Dial("tcp", netip.AddrPortFrom(way.addr, listener.Addr().(*net.TCPAddr).AddrPort().Port()).String())
					return err
				})
			}
			if err == nil {
				l.server, err = listener.Accept()
			}
			if err != nil {
				p.t.Fatal(err)
			}
			p.t.Cleanup(func() { l.client.Close(); l.server.Close(); listener.Close() })
			links = append(links, l)
		}
	}
	return links
}

func (p pod) join(want Ambient, spare bool) {
	p.t.Helper()
	result, err := p.netns.Apply(p.t.Context(), want, Options{Backends: only(p.backend), Existing: ReplaceIfDifferent, SpareConnections: spare})
	if err != nil || result.Unspared != nil || !result.Changed {
		p.t.Fatalf("got %+v, %v", result, err)
	}
}

func TestOpenConnectionsSurviveJoining(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		clientFirst, serverFirst, busy := p.openLinks(), p.openLinks(), p.openLinks()
		var talkers sync.WaitGroup
		joined := make(chan struct{})
		for _, l := range busy {
			talkers.Go(func() {
				for last := false; !last; {
					select {
					case <-joined:
						last = true
					case <-time.After(time.Millisecond):
					}
					if err := l.exchange(false); err != nil {
						t.Errorf("a busy connection: %v", err)
						return
					}
				}
			})
		}
		defer talkers.Wait()
		defer close(joined)
		p.join(enrolled(), true)
		for i := range clientFirst {
			if err := errors.Join(clientFirst[i].exchange(false), serverFirst[i].exchange(true)); err != nil {
				t.Errorf("an idle connection: %v", err)
			}
		}
		// An entry that ran out while its connection was idle would only put the reset off.
		for _, flow := range p.conntrack(v4) {
			if flow.TimeOut < 200 {
				t.Errorf("this entry is soon gone: %v", flow)
			}
		}
		p.WantCaptured(true)
	})
}

// This shows that the test above can fail.
func TestOpenConnectionsAreResetUnlessSpared(t *testing.T) {
	p := open(t, testnet.NewFixture(t, v4), backends[0])
	links := p.openLinks()
	p.join(enrolled(), false)
	client := links[0].client
	_, writeErr := client.Write([]byte("hello"))
	deadlineErr := client.SetReadDeadline(time.Now().Add(10 * time.Second))
	if _, err := client.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the client got %v", errors.Join(writeErr, deadlineErr, err))
	}
}

func TestConnectionsSurviveTheirFamilyJoiningLater(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		links := p.openLinks()
		p.join(enrolled(withoutIPv6), true)
		p.join(enrolled(), true)
		for _, l := range links {
			if err := l.exchange(false); err != nil {
				t.Error(err)
			}
		}
	})
}

// A spared connection's entry must end with it, or its ports would be a way round ztunnel.
func TestASparedConnectionsPortsAreCapturedOnceItEnds(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		inbound := p.openLinks()[0]
		p.join(enrolled(), true)
		if err := errors.Join(inbound.client.(*net.TCPConn).SetLinger(0), inbound.client.Close()); err != nil {
			t.Fatal(err)
		}
		got, err := callAgain(p.Peer, inbound)
		if err != nil || got.Server != testnet.Proxy {
			t.Errorf("the next connection reached %+v, %v", got, err)
		}
	})
}

func (p pod) conntrack(family capture.Family) (flows []*netlink.ConntrackFlow) {
	p.t.Helper()
	err := p.Pod.Do(func() (err error) {
		flows, err = netlink.ConntrackTableList(netlink.ConntrackTable, netlink.InetFamily(addressFamilies[family]))
		return err
	})
	if err != nil {
		p.t.Fatal(err)
	}
	return flows
}

func TestAResolverThatKeepsItsSocketFollowsEachChange(t *testing.T) {
	onEachBackend(t, func(t *testing.T, p pod) {
		// The pod's own rules keep conntrack and NAT running after ours have gone.
		p.Run("table inet own { chain out { type nat hook output priority 0; tcp dport 9 redirect; }; }", "nft", "-f", "-")
		var sockets []net.Conn
		for _, family := range p.Families {
			err := p.Pod.Do(func() error {
				socket, err := net.Dial("udp", netip.AddrPortFrom(testnet.Of(family).Peer, 53).String())
				sockets = append(sockets, socket)
				return err
			})
			if err != nil {
				t.Fatal(err)
			}
			defer sockets[len(sockets)-1].Close()
		}
		wantAnswerFrom := func(when, server string) {
			t.Helper()
			for _, socket := range sockets {
				answer := make([]byte, 1024)
				_, writeErr := socket.Write([]byte{0})
				deadlineErr := socket.SetReadDeadline(time.Now().Add(10 * time.Second))
				n, err := socket.Read(answer)
				if err := errors.Join(writeErr, deadlineErr, err); err != nil || !strings.Contains(string(answer[:n]), server) {
					t.Fatalf("%s, %v answered %s, %v; want %s", when, socket.RemoteAddr(), answer[:n], err, server)
				}
			}
		}
		wantAnswerFrom("at first", "peer")
		p.join(enrolled(), true)
		wantAnswerFrom("after joining", testnet.Proxy)
		p.join(enrolled(withoutDNS), false)
		wantAnswerFrom("with DNS capture off", "peer")
		p.join(enrolled(), false)
		wantAnswerFrom("with it on again", testnet.Proxy)
		for key, value := range (settings{capture.ExclusionUIDs: "0", capture.ExclusionOutboundPorts: "53"}) {
			p.join(enrolledExcluding(t, settings{key: value}), false)
			wantAnswerFrom("with "+string(key), "peer")
			p.join(enrolled(), false)
			wantAnswerFrom("without "+string(key), testnet.Proxy)
		}
		p.wantAmbientRemoved()
		wantAnswerFrom("after leaving", "peer")
	})
}
