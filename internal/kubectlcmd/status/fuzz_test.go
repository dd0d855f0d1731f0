package status

import (
	"encoding/json"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/cni/nodereport"
)

// FuzzEarlierDoctor checks that no failure in the report of an agent of release 0.1.0 is lost, or turned into a captured pod.
func FuzzEarlierDoctor(f *testing.F) {
	for _, checks := range [][]nodereport.Check{
		{{Name: "agent", Status: nodereport.Pass}, {Name: "capture", Status: nodereport.Pass, Detail: "a connection reached the proxy's port by iptables-nft"}},
		{{Name: "pods", Status: nodereport.Pass, Detail: "shop/web-0 is captured"}, {Name: "pods", Status: nodereport.Fail, Detail: "shop/web-1 is not captured: it has no rules"}},
		{{Name: "pods", Status: nodereport.Skip, Detail: "the rules of shop/db.0 cannot be read: denied"}, {Name: "agent", Status: nodereport.Fail, Detail: "not ready"}},
	} {
		seed, err := json.Marshal(nodereport.Report{Node: "node", Version: "0.1.0", Checks: checks})
		if err != nil {
			f.Fatal(err)
		}
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var report nodereport.Report
		if json.Unmarshal(data, &report) != nil {
			return
		}
		checks := map[nodereport.Status]int{}
		for _, check := range report.Checks {
			checks[check.Status]++
		}
		node, pods := fromDoctor(report), map[nodereport.PodState]int{}
		for _, pod := range node.Pods {
			pods[pod.State]++
		}
		if len(node.Problems)+pods[nodereport.Uncaptured] != checks[nodereport.Fail] || pods[nodereport.Captured] > checks[nodereport.Pass] {
			t.Errorf("%s gives %+v", data, node)
		}
	})
}
