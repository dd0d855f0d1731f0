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
	// debounce lets a burst of file events, such as a truncation and its write, count as one.
	debounce = 10 * time.Millisecond
	// maxAttempts is how often one Sync or Uninstall tries to edit a file that its owner keeps writing.
	maxAttempts = 20
)

// ErrUninstallRequested is what Run returns when `install-cni uninstall` has asked the agent to stop installing.
var ErrUninstallRequested = remedy.New("install-cni uninstall was run on this node", "delete this pod to install again")

// Installer makes a node match a Config. Each Sync reads the node afresh and writes only what differs,
// so a first installation, a restart and the repair of a deleted file are all the same code, and a node
// that is already right is not touched. Every write is atomic or leaves a valid file, since the runtime
// may read at any moment.
//
// The caller must hold the Lock. An Installer is not safe for concurrent use.
type Installer struct {
	config Config
	log    *slog.Logger

	// verified has the fingerprint of each installed program that was found to match the image's.
	verified map[string]fingerprint
	backoff  revertBackoff
	// lastWarning keeps a warning that still applies from being logged on every Sync.
	lastWarning string

	// These describe the latest Sync: whether it wrote anything, how soon the next one is due if no file
	// changes, and what it found in the configuration directory.
	changed  bool
	nextSync time.Duration
	files    []ConfFile
}

// New returns an installer that has not yet looked at the node.
func New(config Config, log *slog.Logger) *Installer {
	return &Installer{config: config, log: log, verified: map[string]fingerprint{}}
}

// Run calls Sync whenever the node may have changed, and hands each outcome to report. It returns
// nil once ctx ends, or ErrUninstallRequested. Either way it leaves everything installed.
func (in *Installer) Run(ctx context.Context, report func(Status)) error {
	clearUninstallRequest(in.config.Entry.RunDir)
	removeTempFiles(in.config)
	watcher := newWatcher(in.log)
	defer watcher.close()
	for ctx.Err() == nil {
		if uninstallRequested(in.config.Entry.RunDir) {
			return ErrUninstallRequested
		}
		watcher.watchDirs(in.config, in.files)
		report(in.Sync())
		// A directory that was not yet watched may have changed since Sync read it, so sync again at once.
		if !watcher.watchDirs(in.config, in.files) {
			watcher.wait(ctx, in.nextSync)
		}
	}
	return nil
}

// Sync writes whatever differs from the wanted state.
func (in *Installer) Sync() Status {
	in.changed, in.nextSync = false, in.config.Poll
	stage, err := StageBinaries, in.syncBinaries()
	if err == nil {
		stage, err = StageKubeconfig, in.syncKubeconfig()
	}
	if err == nil {
		for range maxAttempts {
			stage, err = in.syncEntry()
			if !errors.Is(err, errConcurrentWrite) {
				break
			}
		}
	}
	return Status{Err: err, Stage: stage, Wrote: in.changed}
}

// syncEntry makes one attempt to bring the configuration directory to the wanted state.
func (in *Installer) syncEntry() (stage Stage, err error) {
	if in.files, err = in.config.ReadConfDir(); err != nil {
		return StageEntry, err
	}
	p := in.config.plan(in.files)
	if p.warning != "" && p.warning != in.lastWarning {
		in.log.Warn(p.warning)
	}
	in.lastWarning = p.warning

	if p.install != nil {
		if pause := in.backoff.recordMissing(time.Now(), p.primaryContent); pause > 0 {
			return StageWait, in.backOff(pause)
		}
		if err := in.apply(*p.install); err != nil {
			return StageEntry, err
		}
		in.backoff.recordWrite(time.Now())
	}
	for _, ch := range p.cleanup {
		if err := in.apply(ch); err != nil {
			return StageEntry, err
		}
	}
	if p.blocked != nil {
		return StageWait, p.blocked
	}
	if left := in.backoff.recordPresent(time.Now()); left > 0 {
		return StageWait, in.backOff(left)
	}
	return StageEntry, nil
}

// backOff schedules the next Sync, and returns the error that explains the wait.
func (in *Installer) backOff(retry time.Duration) error {
	in.nextSync = min(in.nextSync, retry)
	return remedy.Wrap(fmt.Errorf("another program keeps removing the entry from %s, so the agent is backing off and new pods may not be captured", in.config.HostConfDir),
		"if the primary CNI is Cilium, set its cni.exclusive=false")
}

func (in *Installer) apply(ch change) error {
	if err := in.config.apply(ch); errors.Is(err, errConcurrentWrite) {
		return fmt.Errorf("%s: %w", in.config.hostPath(ch.name), err)
	} else if err != nil {
		return err
	}
	in.wrote(ch.description, in.config.hostPath(ch.name))
	return nil
}

// wrote logs a change to the node, and notes it for the Status.
func (in *Installer) wrote(what, path string) {
	in.changed = true
	in.log.Info(what + " " + path)
}
