package repair

import (
	"errors"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
)

func TestStartingPodsAreCheckedFirst(t *testing.T) {
	starting := map[string]bool{"new": true}
	queue := newQueue(func(uid string) bool { return starting[uid] })
	defer queue.ShutDown()
	for _, uid := range []string{"old", "rebooted", "new", "old"} {
		queue.Add(uid)
	}
	starting["rebooted"] = true
	queue.Add("rebooted")
	var got []string
	for queue.Len() > 0 {
		uid, _ := queue.Get()
		got = append(got, uid)
	}
	if want := []string{"new", "rebooted", "old"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestABurstSharesOneScan(t *testing.T) {
	scans, failures := 0, 0
	missing := t.TempDir()
	scanner := sharedScanner{
		scan:      func() (*procscan.Index, error) { scans++; return procscan.Scan(missing) },
		onFailure: func(error) { failures++ },
	}
	for burst := 1; burst <= 2; burst++ {
		asked := time.Now()
		var checks sync.WaitGroup
		for range 50 {
			checks.Go(func() { scanner.indexAfter(asked) })
		}
		checks.Wait()
		if scans != burst {
			t.Errorf("got %d scans after %d bursts", scans, burst)
		}
	}
	if failures != 1 {
		t.Errorf("a lasting failure was reported %d times", failures)
	}
}

func TestOnlyRecentSuccessfulDeletionsSpendTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var budget deletionBudget
		refused := errors.New("refused")
		try := func(times int, workload string, answer, want error) {
			t.Helper()
			for range times {
				if got := budget.spend(workload, func() error { return answer }); !errors.Is(got, want) {
					t.Errorf("got %v, want %v", got, want)
				}
			}
		}
		try(2*deletionsPerWindow, "web", refused, refused)
		try(deletionsPerWindow, "web", nil, nil)
		try(1, "web", nil, errBudgetSpent)
		try(1, "db", nil, nil)
		time.Sleep(deletionWindow + time.Second) // on synctest's clock
		try(deletionsPerWindow, "web", nil, nil)
	})
}

func TestAdviceNeitherDelaysNorCrowdsOutOtherEvents(t *testing.T) {
	sender := newEventSender(nil, "node", slog.New(slog.DiscardHandler))
	for range 2 * eventQueueLength {
		sender.send(agentapi.PodRef{Name: "noisy"}, event{reason: "MisspeltAnnotation", advice: true})
	}
	sender.send(agentapi.PodRef{Name: "quiet"}, event{reason: reasonNotCaptured})
	for _, want := range []string{reasonNotCaptured, "MisspeltAnnotation"} {
		if got := sender.next(t.Context()).Reason; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
