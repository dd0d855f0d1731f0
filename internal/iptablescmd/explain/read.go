// Package explain says what capture does to a pod, offline, and how a namespace's live rules differ
// from that. It uses the plugin's own decision and rules, so it cannot drift from them.
package explain

import (
	"fmt"
	"io"
	"net/netip"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/workload"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/internal/yamldoc"
)

// Subject is a pod, or a workload's pod template.
type Subject struct {
	// Name is like "Deployment shop/cart".
	Name string
	Pod  mesh.Pod
	// Addrs are known only for a pod that was exported with its status.
	Addrs []netip.Addr
}

// ReadFile returns the pods in a manifest, of which there is at least one. The path - is stdin.
func ReadFile(path string, stdin io.Reader) ([]Subject, error) {
	name := yamldoc.Name(path)
	data, err := yamldoc.ReadFile(path, stdin)
	if err != nil {
		return nil, err
	}
	docs, err := yamldoc.Parse(name, data)
	if err != nil {
		return nil, err
	}
	var subjects []Subject
	for _, template := range workload.Find(docs) {
		subject := Subject{Name: template.String()}
		if subject.Pod, err = template.Pod(); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		for _, item := range yamldoc.Items(yamldoc.Get(template.Node, "status", "podIPs")) {
			if addr, err := netip.ParseAddr(yamldoc.Text(item, "ip")); err == nil {
				subject.Addrs = append(subject.Addrs, addr)
			}
		}
		subjects = append(subjects, subject)
	}
	if len(subjects) == 0 {
		return nil, remedy.Wrap(fmt.Errorf("%s holds no pod", name), "give a Pod, or a workload such as a Deployment")
	}
	return subjects, nil
}
