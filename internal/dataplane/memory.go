package dataplane

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

const (
	// memorySpan is how long a cure that we cannot see, such as a new SELinux policy, may go unnoticed.
	memorySpan = 10 * time.Minute
	// maxMemoryBytes is far more than a record for each backend and module takes.
	maxMemoryBytes = 64 << 10
)

// Memory is a file in which a node keeps the backends that cannot work on it, so that not every pod pays
// to find that out. The empty Memory keeps nothing.
//
// It only saves time: a backend that it lists is tried last instead of in its turn. So a file that is
// lost, damaged, out of date or cannot be written never stops a pod, and writers need no lock.
type Memory string

// record is one failure that was the node's, and not its pod's.
type record struct {
	Backend netfilter.Backend `json:"backend"`
	Time    time.Time         `json:"time"`
	// Modules were missing. The record then holds for the pods that need one of them.
	Modules MissingModules `json:"modules,omitempty"`
	// Otherwise even a default pod failed, for this Reason. That holds for pods with at least these Families.
	Reason   string           `json:"reason,omitempty"`
	Families []capture.Family `json:"families,omitempty"`
}

func (r record) failure() Failure {
	if len(r.Modules) > 0 {
		return Failure{r.Backend, r.Modules}
	}
	return Failure{r.Backend, errors.New(r.Reason)}
}

// isStale is true once the record is old, or someone has loaded one of its modules.
func (r record) isStale() bool {
	age := time.Since(r.Time)
	return age < 0 || age > memorySpan || slices.ContainsFunc(r.Modules, func(name string) bool {
		return unix.Access(filepath.Join("/sys/module", name), unix.F_OK) == nil
	})
}

// Failures returns what the node remembers now.
func (m Memory) Failures() Failures {
	var failures Failures
	for _, r := range m.read() {
		failures = append(failures, r.failure())
	}
	return failures
}

func (m Memory) read() []record {
	file, err := os.OpenFile(string(m), os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	var records []record
	if json.NewDecoder(io.LimitReader(file, maxMemoryBytes)).Decode(&records) != nil {
		return nil
	}
	return slices.DeleteFunc(records, record.isStale)
}

// add replaces an earlier record of the same fault.
func (m Memory) add(r record) {
	r.Time = time.Now()
	m.write(append(slices.DeleteFunc(m.read(), r.isSameFault), r))
}

func (m Memory) forget(r record) { m.write(slices.DeleteFunc(m.read(), r.isSameFault)) }

func (r record) isSameFault(other record) bool {
	return r.Backend == other.Backend && slices.Equal(r.Modules, other.Modules) && slices.Equal(r.Families, other.Families)
}

// write gives up quietly, as when the directory is full. The next pod then finds the fault for itself.
func (m Memory) write(records []record) {
	if m == "" {
		return
	}
	data, err := json.Marshal(records)
	temporary := fmt.Sprintf("%s.%d", m, unix.Gettid())
	if err != nil || os.WriteFile(temporary, data, 0o600) != nil || os.Rename(temporary, string(m)) != nil {
		_ = os.Remove(temporary)
	}
}
