//go:build soak

package soak

import (
	"sync"
	"time"
)

// spans are the stretches of time in which something was so. They may overlap.
type spans struct {
	mu sync.Mutex
	// all is in the order of their beginnings. One that has not ended has a zero end.
	all []span
}

type span struct{ begin, end time.Time }

func (s *spans) begin() (end func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	index := len(s.all)
	s.all = append(s.all, span{begin: time.Now()})
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.all[index].end = time.Now()
	}
}

// during returns how much of the time between from and to lies in a span.
func (s *spans) during(from, to time.Time) (covered time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, span := range s.all {
		if span.begin.Before(from) {
			span.begin = from
		}
		if span.end.IsZero() || span.end.After(to) {
			span.end = to
		}
		if span.end.After(span.begin) {
			covered += span.end.Sub(span.begin)
			from = span.end
		}
	}
	return covered
}
