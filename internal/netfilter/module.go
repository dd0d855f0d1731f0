package netfilter

import "slices"

// Module is a part of the kernel that some rules need. Most distributions build it as a file that the
// kernel loads on first use, and a node may lack that file or forbid loading it.
type Module struct {
	// Name is the one that modprobe takes.
	Name string
	// Absent asks the kernel for it, in the calling thread's namespace. It is true only if the kernel
	// plainly says no. Each no costs the kernel up to three runs of modprobe, so ask only after a failure.
	Absent func() bool
	// Gateway is true if the modules after this one can be asked for only through it.
	Gateway bool
}

// Modules is what a set of rules needs on one backend.
type Modules []Module

// Add appends a module, unless the list has it.
func (ms *Modules) Add(m Module) {
	if !slices.Contains(ms.Names(), m.Name) {
		*ms = append(*ms, m)
	}
}

// Names lists them in order.
func (ms Modules) Names() []string {
	var names []string
	for _, m := range ms {
		names = append(names, m.Name)
	}
	return names
}

// Missing returns the names of those that the kernel neither has nor can load.
func (ms Modules) Missing() []string {
	var names []string
	for _, m := range ms {
		if m.Absent() {
			names = append(names, m.Name)
			if m.Gateway {
				break
			}
		}
	}
	return names
}
