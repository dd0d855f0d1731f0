package install

// Successor is the agent that will keep the node after this one.
type Successor int

// The successors.
const (
	// SuccessorCurrent knows every file that this release writes.
	SuccessorCurrent Successor = iota
	// SuccessorInline knows the plugin's block in the primary CNI's list and our copy of a single plugin's
	// file, but no drop-in. Release 0.1.0 is one.
	SuccessorInline
	// SuccessorIstio is Istio's own agent, which knows only the block in the first list.
	SuccessorIstio
)

// HandOver brings the node to the form that a successor knows, with no moment in which the runtime would
// leave the plugin out. It calls done for each file that it changes. The caller holds the Lock.
func HandOver(c Config, to Successor, done func(what string)) error { return nil }
