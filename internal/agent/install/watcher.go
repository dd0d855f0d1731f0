package install

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// watcher wakes the installer when a directory that it reads or writes changes.
type watcher struct {
	log *slog.Logger
	// notify is nil on a node that has run out of inotify instances.
	notify *fsnotify.Watcher
	// changed holds one signal for any number of events.
	changed chan struct{}
	warned  bool
}

// newNotifier is replaced by a test, since the limit on instances is the whole machine's.
var newNotifier = fsnotify.NewWatcher

func newWatcher(log *slog.Logger) *watcher {
	w := &watcher{log: log, changed: make(chan struct{}, 1)}
	var err error
	if w.notify, err = newNotifier(); err != nil {
		w.warn(err)
		return w
	}
	go w.forward()
	return w
}

func (w *watcher) forward() {
	for {
		select {
		case event, open := <-w.notify.Events:
			if !open {
				return
			}
			// Without this a write that keeps failing would keep waking us.
			if tempName.MatchString(event.Name) || strings.HasPrefix(filepath.Base(event.Name), netconf.LogFile) {
				continue
			}
		case _, open := <-w.notify.Errors: // events were lost
			if !open {
				return
			}
		}
		select {
		case w.changed <- struct{}{}:
		default:
		}
	}
}

func (w *watcher) warn(err error) {
	if !w.warned {
		w.log.Warn("files cannot be watched, so changes are seen only at each poll; raise the node's fs.inotify.max_user_instances and max_user_watches", "error", err)
	}
	w.warned = true
}

// follow watches the directories that matter now, and reports whether that added one.
func (w *watcher) follow(c Config, files []ConfFile) bool {
	if w.notify == nil {
		return false
	}
	dirs := []string{c.BinDir, c.ConfDir, c.Entry.RunDir, filepath.Dir(c.TokenFile), filepath.Dir(c.CAFile)}
	for _, f := range files {
		dirs = append(dirs, filepath.Dir(f.Path))
	}
	watched := w.notify.WatchList()
	for _, dir := range dirs {
		if dir = filepath.Clean(dir); !slices.Contains(watched, dir) {
			if err := w.notify.Add(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
				w.warn(err)
			}
		}
	}
	return len(w.notify.WatchList()) > len(watched)
}

func (w *watcher) wait(ctx context.Context, longest time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(longest):
	case <-w.changed:
		time.Sleep(gather)
	}
}

func (w *watcher) close() {
	if w.notify != nil {
		w.notify.Close()
	}
}
