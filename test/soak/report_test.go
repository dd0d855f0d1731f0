//go:build soak

package soak

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"text/tabwriter"
	"time"
)

// A promise names the things that must not happen.
type promise string

const (
	passedPlugin      promise = "mesh pods that passed the plugin uncaptured"
	startedUncaptured promise = "mesh pods whose application started uncaptured"
	plainCaptured     promise = "pods outside the mesh that were captured"
	otherRefused      promise = "plain, istio-init, ztunnel or agent pods refused"
	deleteFailed      promise = "DELs that the plugin failed"
	damagedConfig     promise = "damaged configuration files"

	escaped      promise = "connections that escaped from a running mesh pod with no flush"
	probeFailed  promise = "probes that failed with no flush of the node"
	restoredLate promise = "flushes that the agent undid late"
)

// A section of the report.
type section string

const (
	podsSection     section = "Started"
	faultsSection   section = "Faults"
	evidenceSection section = "Watched"
	effectsSection  section = "Allowed effects"
	flushesSection  section = "Harm done by flushes"
)

// tally is all that the run has counted. It is safe for concurrent use.
type tally struct {
	mu      sync.Mutex
	counts  map[section]map[string]int
	broken  map[promise][]string
	outages map[string][]outage
}

func newTally() *tally {
	return &tally{counts: map[section]map[string]int{}, broken: map[promise][]string{}, outages: map[string][]outage{}}
}

func (c *tally) count(in section, what string, n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts[in] == nil {
		c.counts[in] = map[string]int{}
	}
	c.counts[in][what] += n
}

// broke records one breach of a promise. The same text counts once.
func (c *tally) broke(p promise, format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if text := fmt.Sprintf(format, args...); !slices.Contains(c.broken[p], text) {
		c.broken[p] = append(c.broken[p], text)
	}
}

func (c *tally) addOutage(what string, o outage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outages[what] = append(c.outages[what], o)
}

// report logs the figures, and fails the test for each broken promise.
func (s *soak) report(t *testing.T, elapsed time.Duration, usages []usage) {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "%d pods added and deleted in %v on %s, %d at a time; seed %d\n", s.finished.Load(), elapsed.Round(time.Second), s.Runtime, *workers, *seed)
	for _, section := range []section{podsSection, faultsSection, evidenceSection, effectsSection, flushesSection} {
		if counts := s.counts[section]; counts != nil {
			fmt.Fprintf(w, "\n%s\n", section)
			for _, what := range slices.Sorted(maps.Keys(counts)) {
				fmt.Fprintf(w, "  %s\t%d\n", what, counts[what])
			}
		}
	}

	promises := []promise{passedPlugin, startedUncaptured, plainCaptured, otherRefused, deleteFailed, damagedConfig}
	if s.ambient {
		promises = append(promises, escaped, probeFailed, restoredLate)
		s.reportOutages(t, w)
	}
	fmt.Fprintf(w, "\nMust be 0\n")
	for _, promise := range promises {
		broken := s.broken[promise]
		fmt.Fprintf(w, "  %s\t%d\n", promise, len(broken))
		if len(broken) > 0 {
			t.Errorf("%s:\n%s", promise, strings.Join(broken[:min(10, len(broken))], "\n"))
		}
	}

	fmt.Fprintf(w, "\nThe agent at rest\tpods so far\tdescriptors\tgoroutines\theap MB\tresident MB\n")
	for _, u := range usages {
		fmt.Fprintf(w, "  %s\t%d\t%d\t%.0f\t%.2f\t%.1f\n", u.when, u.pods, len(u.descriptors), u.goroutines, u.heapMB, u.residentMB)
	}
	w.Flush()
	t.Log("\n" + text.String())
}

func (s *soak) reportOutages(t *testing.T, w *tabwriter.Writer) {
	fmt.Fprintf(w, "\nSeconds until restored\tflushes seen to work\tmedian\tlongest\tlongest with the agent's absence\n")
	for _, what := range []string{nodeRules, podRules} {
		var withAgent, total []float64
		for _, o := range s.outages[what] {
			withAgent, total = append(withAgent, o.withAgent.Seconds()), append(total, o.total.Seconds())
		}
		if len(total) == 0 {
			t.Errorf("no flush of %s had any effect, so their restoring was not tested", what)
			continue
		}
		slices.Sort(withAgent)
		fmt.Fprintf(w, "  %s\t%d\t%.1f\t%.1f\t%.1f\n", what, len(total), withAgent[len(withAgent)/2], slices.Max(withAgent), slices.Max(total))
	}
}
