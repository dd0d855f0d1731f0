package dataplane

import (
	"encoding/json"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnet"
)

// The connections here were not redirected because they are older than the rules. A proxy's own are the same to conntrack.
func TestPortsThatWereGivenUpWithoutRulesAreCapturedAgain(t *testing.T) {
	for name, next := range map[string]func(*testing.T) Wanted{
		"ambient": func(*testing.T) Wanted { return enrolled() },
		"sidecar": func(t *testing.T) Wanted { return Sidecar{Config: mesh(t, nil)} },
	} {
		t.Run(name, func(t *testing.T) {
			onEachBackend(t, func(t *testing.T, p pod) {
				ended, lasting := p.openLinks(), p.openLinks()
				p.join(enrolled(), true)
				if _, err := p.netns.Remove(t.Context(), Ambient{}); err != nil {
					t.Fatal(err)
				}
				p.awaitNoTracking()
				for _, l := range ended {
					if err := errors.Join(l.client.(*net.TCPConn).SetLinger(0), l.client.Close()); err != nil {
						t.Fatal(err)
					}
				}
				p.applyState(next(t), Complete, true)

				for i, l := range ended {
					from := []*testnet.Namespace{p.Peer, p.Pod}[i%2] // as openLinks orders them
					if got, err := callAgain(from, l); err != nil || got.Server != testnet.Proxy {
						t.Errorf("%v to %v reached %+v, %v", l.client.LocalAddr(), l.client.RemoteAddr(), got, err)
					}
				}
				for _, l := range lasting {
					if err := l.exchange(false); err != nil {
						t.Errorf("a connection that is still open: %v", err)
					}
				}
			})
		})
	}
}

// awaitNoTracking waits until the kernel has freed the removed rules, which is when it stops tracking connections.
func (p pod) awaitNoTracking() {
	p.t.Helper()
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		before := len(p.conntrack(v4)) + len(p.conntrack(v6))
		p.Send(p.Out(v4, 80))
		p.Send(p.Out(v6, 80))
		if len(p.conntrack(v4))+len(p.conntrack(v6)) == before {
			return
		}
	}
	p.t.Fatal("the kernel still tracks connections")
}

// callAgain connects between the same ports as a link that has ended.
func callAgain(from *testnet.Namespace, l link) (got testnet.Answer, err error) {
	err = from.Do(func() error {
		conn, err := (&net.Dialer{LocalAddr: l.client.LocalAddr(), Timeout: 10 * time.Second}).Dial("tcp", l.client.RemoteAddr().String())
		if err != nil {
			return err
		}
		defer conn.Close()
		return errors.Join(conn.SetDeadline(time.Now().Add(10*time.Second)), json.NewDecoder(conn).Decode(&got))
	})
	return got, err
}
