package nscache

import (
	"maps"
	"sync"
)

// maxLabelSets bounds the search, and what is kept, where a selector names a label that differs in each Namespace.
const maxLabelSets = 16

// labelSets lets Namespaces share equal maps of labels. Only the labels that the selectors name are kept, so
// thousands of Namespaces have a few sets between them, and a map of its own would be half of what each costs.
type labelSets struct {
	mu    sync.Mutex
	known []map[string]string
}

func (s *labelSets) share(labels map[string]string) map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, known := range s.known {
		if maps.Equal(known, labels) {
			return known
		}
	}
	if len(s.known) < maxLabelSets {
		s.known = append(s.known, labels)
	}
	return labels
}
