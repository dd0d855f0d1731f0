//go:build soak

package soak

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

// How much an agent's memory may grow in the last stage. The heap is the finer measure. Resident memory also
// has pages that the Go runtime has yet to give back, and those of the program that have run for the first time.
const (
	heapSlackMB     = 0.5
	residentSlackMB = 3
)

// goroutineSlack is how far apart the counts of idle agents are, even before the first pod. A leak for each
// pod, or for each fault of one kind, would add more.
const goroutineSlack = 2

// usage is what the agent holds while the node is at rest.
type usage struct {
	when, pid string
	// pods is how many had been added and deleted by then.
	pods int
	// descriptors has what each one refers to.
	descriptors                    []string
	goroutines, heapMB, residentMB float64
}

// measureAtRest waits until only the residents are left. It takes the lowest of many readings, since each
// includes whatever the agent is doing just then, and since they allocate enough to have its garbage collected.
func (s *soak) measureAtRest(t *testing.T, when string) usage {
	agent := s.WaitForAgent(t)
	testnode.Eventually(t, "the entry to be in place", s.CheckEntry)
	if s.ambient {
		s.waitUntilOnlyResidentsAreServed(t)
	}
	pid := s.PID(t, agent, "install-cni")
	lowest := s.readUsage(t, pid)
	for range 30 {
		time.Sleep(100 * time.Millisecond)
		now := s.readUsage(t, pid)
		if len(now.descriptors) < len(lowest.descriptors) {
			lowest.descriptors = now.descriptors
		}
		lowest.goroutines = min(lowest.goroutines, now.goroutines)
		lowest.heapMB = min(lowest.heapMB, now.heapMB)
		lowest.residentMB = min(lowest.residentMB, now.residentMB)
	}
	lowest.when, lowest.pid, lowest.pods = when, pid, int(s.finished.Load())
	return lowest
}

func (s *soak) readUsage(t *testing.T, pid string) (u usage) {
	dir := filepath.Join(s.ProcDir(pid), "fd")
	entries, err := os.ReadDir(dir)
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		if target, err := os.Readlink(filepath.Join(dir, entry.Name())); err == nil { // or it has just been closed
			u.descriptors = append(u.descriptors, target)
		}
	}
	metrics := s.Metrics(t)
	read := func(series string) float64 {
		if metrics[series] == 0 {
			t.Fatalf("the agent's metrics have no %s", series)
		}
		return metrics[series]
	}
	u.goroutines, u.heapMB, u.residentMB = read("go_goroutines"), read("go_memstats_heap_alloc_bytes")/1e6, read("process_resident_memory_bytes")/1e6
	return u
}

// waitUntilOnlyResidentsAreServed fails the test if a deleted pod has left a proxy or an exempt address behind.
func (s *soak) waitUntilOnlyResidentsAreServed(t *testing.T) {
	var names, addresses []string
	for _, pod := range s.residents.enrolled() {
		s.waitForState(t, pod, enrolled)
		names = append(names, pod.Name)
		for _, address := range pod.Status.PodIPs {
			addresses = append(addresses, address.IP)
		}
	}
	testnode.Eventually(t, "only the residents to be served", func() error {
		_, served, err := s.Get(s.WaitForZtunnel(t), 15021, "/workloads")
		if !sameItems(strings.Fields(served), names) {
			return errors.Join(fmt.Errorf("ztunnel serves %q", served), err)
		}
		// On a kernel without ipset the agent uses nftables.
		if exempt := s.IPSetEntries(t); len(s.IPSets(t)) > 0 && !sameItems(exempt, addresses) {
			return fmt.Errorf("the ipsets have %v, and the residents %v", exempt, addresses)
		}
		return nil
	})
}

func sameItems(a, b []string) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

func expectFlat(t *testing.T, before, after usage) {
	if before.pid != after.pid {
		t.Fatalf("the agent has restarted by itself: it was process %s, and is %s", before.pid, after.pid)
	}
	if len(after.descriptors) > len(before.descriptors) {
		t.Errorf("the agent's descriptors grew from\n%v\nto\n%v", before.descriptors, after.descriptors)
	}
	if after.goroutines > before.goroutines+goroutineSlack {
		t.Errorf("the agent's goroutines grew from %v to %v", before.goroutines, after.goroutines)
	}
	if after.heapMB > before.heapMB+heapSlackMB {
		t.Errorf("the agent's heap grew from %.2f MB to %.2f MB", before.heapMB, after.heapMB)
	}
	if after.residentMB > before.residentMB+residentSlackMB {
		t.Errorf("the agent's resident memory grew from %.1f MB to %.1f MB", before.residentMB, after.residentMB)
	}
}
