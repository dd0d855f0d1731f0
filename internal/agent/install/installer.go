package install

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

const (
	// gather lets a burst of file events, such as a truncation and its write, count as one.
	gather = 10 * time.Millisecond
	// attempts bounds one look's retries against a busy owner.
	attempts = 20
)

// ErrDismissed ends Run when the uninstall command wants the node.
var ErrDismissed = remedy.New("install-cni uninstall was run on this node", "delete this pod to install again")

// Installer makes a node match a Config. Its caller holds the Lock.
type Installer struct {
	config Config
	log    *slog.Logger

	verified map[string]stamp
	contest  contest
	warned   string

	// These describe the latest Sync.
	changed bool
	again   time.Duration
	files   []ConfFile
}

// New returns an installer that has not yet looked at the node.
func New(config Config, log *slog.Logger) *Installer {
	return &Installer{config: config, log: log, verified: map[string]stamp{}}
}

// Run calls Sync whenever the node may have changed, and hands each outcome to report. It leaves
// everything installed when it returns, which is with nil once ctx ends, or with ErrDismissed.
func (in *Installer) Run(ctx context.Context, report func(Status)) error {
	withdrawDismissal(in.config.Entry.RunDir)
	removeLeftovers(in.config)
	watcher := newWatcher(in.log)
	defer watcher.close()
	for ctx.Err() == nil {
		if dismissed(in.config.Entry.RunDir) {
			return ErrDismissed
		}
		watcher.follow(in.config, in.files)
		report(in.Sync())
		// What is watched only now may have changed since Sync read it.
		if !watcher.follow(in.config, in.files) {
			watcher.wait(ctx, in.again)
		}
	}
	return nil
}

// Sync writes whatever differs from the wanted state.
func (in *Installer) Sync() Status {
	in.changed, in.again = false, in.config.Poll
	stage, err := StageBinaries, in.syncBinaries()
	if err == nil {
		stage, err = StageKubeconfig, in.syncKubeconfig()
	}
	if err == nil {
		for range attempts {
			if stage, err = in.syncEntry(); !errors.Is(err, errOvertaken) {
				break
			}
		}
	}
	return Status{Err: err, Stage: stage, Wrote: in.changed}
}

func (in *Installer) syncEntry() (stage Stage, err error) {
	if in.files, err = in.config.ReadConfDir(); err != nil {
		return StageEntry, err
	}
	p := in.config.plan(in.files)
	if p.warning != "" && p.warning != in.warned {
		in.log.Warn(p.warning)
	}
	in.warned = p.warning

	if p.put != nil {
		if pause := in.contest.pause(time.Now(), p.source); pause > 0 {
			return StageWait, in.contested(pause)
		}
		if err := in.apply(*p.put); err != nil {
			return StageEntry, err
		}
		in.contest.wrote(time.Now())
	}
	for _, ch := range p.tidy {
		if err := in.apply(ch); err != nil {
			return StageEntry, err
		}
	}
	if p.blocked != nil {
		return StageWait, p.blocked
	}
	if left := in.contest.probation(time.Now()); left > 0 {
		return StageWait, in.contested(left)
	}
	return StageEntry, nil
}

func (in *Installer) contested(retry time.Duration) error {
	in.again = min(in.again, retry)
	return remedy.Wrap(fmt.Errorf("another program keeps removing the entry from %s, so the agent is backing off and new pods may not be captured", in.config.HostConfDir),
		"if the primary CNI is Cilium, set its cni.exclusive=false")
}

func (in *Installer) apply(ch change) error {
	if err := in.config.apply(ch); errors.Is(err, errOvertaken) {
		return fmt.Errorf("%s: %w", in.config.hostPath(ch.name), err)
	} else if err != nil {
		return err
	}
	in.wrote(ch.what, in.config.hostPath(ch.name))
	return nil
}

func (in *Installer) wrote(what, path string) {
	in.changed = true
	in.log.Info(what + " " + path)
}
