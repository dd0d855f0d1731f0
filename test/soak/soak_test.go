//go:build soak

// Package soak starts and deletes pods on a real node while it injects faults, and counts broken promises.
//
// Its evidence does not come from the product. Capture is judged by who answers a connection made from inside
// the pod, probes by the kubelet's own counters, refusals by the runtime's log, and descriptors by /proc.
package soak

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

var (
	total   = flag.Int("pods", 1000, "how many pods to add and delete")
	workers = flag.Int("workers", 16, "how many of them are on their way at once")
	within  = flag.Duration("within", 0, "spend at most this long starting pods, and so start fewer; 0 is no limit")
	seed    = flag.Uint64("seed", 1, "decides the order and spacing of the faults")
	inline  = flag.Bool("inline", false, "use containerd 1, where a rewrite of the primary CNI's file drops the plugin, and leave ambient mode off")
)

// A stage is a part of the run. After each the node comes to rest, and the agent is measured.
type stage struct {
	name string
	// percent is its share of the pods, and of the time.
	percent    int
	killsAgent bool
}

// One agent lives through the last two stages. The first of them lets it reach its working size, so that
// what it gains in the second is growth.
var stages = []stage{
	{name: "after the last kill", percent: 50, killsAgent: true},
	{name: "warmed up", percent: 15},
	{name: "at the end", percent: 35},
}

type soak struct {
	*testnode.Node
	*tally
	// ctx ends with the whole test, and not with a stage.
	ctx     context.Context
	ambient bool
	// residents and kubelet are set only if ambient is.
	residents residents
	kubelet   *http.Client
	// The times at which a part of the node was broken on purpose.
	agentAway, apiPaused, nodeFlushed spans

	begun, finished atomic.Int32
	rewrites        int
	mayKillAgent    func() bool
	// underWay has the time at which each pod that has yet to go was begun, by its name.
	underWay sync.Map
	// missedPlugin has the mesh pods that the runtime added while our entry was missing from its configuration.
	missedPlugin sync.Map
}

func TestSoak(t *testing.T) {
	s := start(t)
	s.proveRefusalsShow(t)
	stopWatchingConfig := testnode.WatchConfig(t, s.checkConfig)
	stopWatchingResidents := s.watchResidents(t)

	usages := []usage{s.measureAtRest(t, "at the start")}
	faults, began := s.faults(), time.Now()
	for _, stage := range stages {
		s.run(t, stage, faults)
		if t.Failed() {
			t.FailNow() // a pod or a fault is stuck, so the node would never come to rest
		}
		usages = append(usages, s.measureAtRest(t, stage.name))
	}
	elapsed := time.Since(began)

	stopWatchingResidents()
	for _, err := range stopWatchingConfig() {
		s.broke(damagedConfig, "%v", err)
	}
	s.uninstall(t)
	s.judgeRepairs(t)
	s.judgeRuntimeLog(t)
	expectFlat(t, usages[len(usages)-2], usages[len(usages)-1])
	s.report(t, elapsed, usages)
}

func start(t *testing.T) *soak {
	if *inline {
		s := &soak{Node: testnode.StartOn(t, testnode.Containerd1), tally: newTally(), ctx: t.Context()}
		s.Install(t)
		return s
	}
	s := &soak{Node: testnode.StartOn(t, testnode.Containerd2), tally: newTally(), ctx: t.Context(), ambient: true}
	// By default a running sidecar pod that loses its rules is only reported.
	s.Install(t, "profile=ambient", "repair.runningPods=true", fmt.Sprint("repair.interval=", podCheckInterval))
	s.InstallZtunnel(t)
	s.kubelet = kubeletClient(t, s.Node)
	s.startResidents(t)
	return s
}

// run has pods come and go until the stage's share is done. Each series of faults runs by itself, so that
// faults of different series overlap, and strikes at least once.
func (s *soak) run(t *testing.T, stage stage, faults []*series) {
	began := time.Now()
	var pods, striking sync.WaitGroup
	hasTime := func() bool { return *within == 0 || time.Since(began) < *within*time.Duration(stage.percent)/100 }
	var left atomic.Int32
	left.Store(int32(max(1, *total*stage.percent/100)))
	for worker := range *workers {
		pods.Go(func() {
			t.Run(fmt.Sprint("pods ", worker), func(t *testing.T) {
				for hasTime() && left.Add(-1) >= 0 {
					s.addAndDelete(t, int(s.begun.Add(1)))
				}
			})
		})
	}
	podsDone := make(chan struct{})
	for _, series := range faults {
		striking.Go(func() { t.Run(series.name, func(t *testing.T) { series.run(t, stage, podsDone) }) })
	}
	pods.Wait()
	close(podsDone)
	striking.Wait()
	t.Logf("%s: %d pods so far; the stage took %v", stage.name, s.finished.Load(), time.Since(began).Round(time.Second))
}

// A series is faults that strike one after another.
type series struct {
	name string
	// maxPause is the longest time between two of them.
	maxPause time.Duration
	strike   func(*testing.T, turn)
	// mayStrike is nil for faults that hold no pod back.
	mayStrike func() bool

	random  *rand.Rand
	strikes int
}

// A turn is what one fault of a series has to go on.
type turn struct {
	*rand.Rand
	// number counts from 0. A series with a few kinds of fault takes them in turn, so that a short run has each.
	number int
	stage  stage
}

func (r turn) upTo(limit time.Duration) time.Duration { return time.Duration(r.Int64N(int64(limit))) }

func (s *series) run(t *testing.T, stage stage, stop <-chan struct{}) {
	for first := true; ; first = false {
		next := turn{s.random, s.strikes, stage}
		if s.mayStrike == nil || s.mayStrike() || first {
			s.strikes++
			s.strike(t, next)
		}
		select {
		case <-stop:
			return
		case <-time.After(next.upTo(s.maxPause)):
		}
	}
}

// afterProgress returns a test that passes once some pods have come and gone since it last did. On a slow
// machine, faults that went only by the clock would follow each other too closely for any ambient pod to start.
func (s *soak) afterProgress() func() bool {
	var next int32
	return func() bool {
		done := s.finished.Load()
		if done < next || s.somePodIsOverdue() {
			return false
		}
		next = done + int32(*workers+1)/2
		return true
	}
}

// somePodIsOverdue holds faults back for a pod whose every attempt to start has met one. The plugin is right to
// refuse it each time, and only a pod that cannot start on a sound node should run out of time.
func (s *soak) somePodIsOverdue() bool {
	for _, began := range s.underWay.Range {
		if time.Since(began.(time.Time)) > time.Minute {
			return true
		}
	}
	return false
}

func (s *soak) faults() []*series {
	s.mayKillAgent = s.afterProgress()
	all := []*series{{name: "agent and API server", maxPause: 3 * time.Second, strike: s.strikeAgentOrAPIServer}}
	if s.ambient {
		all = append(all,
			&series{name: "ztunnel", maxPause: 30 * time.Second, strike: s.restartZtunnel, mayStrike: s.afterProgress()},
			&series{name: "labels", maxPause: 5 * time.Second, strike: s.flipLabel},
			&series{name: "node firewall", maxPause: 40 * time.Second, strike: s.flushNode, mayStrike: s.afterProgress()},
			&series{name: "pod rules", maxPause: 20 * time.Second, strike: s.flushPod})
	}
	for i, series := range all {
		series.random = rand.New(rand.NewPCG(*seed, uint64(i)))
	}
	return all
}

// checkConfig allows the primary CNI's file with our entry or without it.
func (s *soak) checkConfig() error {
	config, err := os.ReadFile(filepath.Join(s.NetDir, testnode.PrimaryFile))
	if err != nil {
		return err
	}
	plugins, err := testnode.Plugins(config)
	if err == nil && !slices.Equal(plugins, []string{"ptp"}) && !slices.Equal(plugins, []string{"ptp", netconf.Type}) {
		return fmt.Errorf("the plugins are %v", plugins)
	}
	return err
}

// uninstall also ends the count of the residents' probes, which must last through their release.
func (s *soak) uninstall(t *testing.T) {
	s.Uninstall(t)
	if files := s.NetFiles(t); len(files) != 1 || files[testnode.PrimaryFile].Content != s.lastWrite() {
		s.broke(damagedConfig, "uninstalling left %v", files)
	}
	if !s.ambient {
		return
	}
	for _, pod := range s.residents.probed() {
		s.waitForState(t, pod, released)
	}
	s.judgeResidentsProbes(t)
}
