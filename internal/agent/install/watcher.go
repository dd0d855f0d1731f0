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

// watcher wakes the installer when a directory that it reads or writes changes. It only makes the
// installer quicker: where inotify is not to be had, it warns once, and the periodic poll does the work.
type watcher struct {
	log *slog.Logger
	// notify is nil on a node that has run out of inotify instances.
	notify *fsnotify.Watcher
	// changed holds one signal for any number of events.
	changed chan struct{}
	warned  bool
}

// newNotifier is a variable so that a test can make it fail. Really using up the inotify instances
// would affect the whole machine.
var newNotifier = fsnotify.NewWatcher

func newWatcher(log *slog.Logger) *watcher {
	w := &watcher{log: log, changed: make(chan struct{}, 1)}
	var err error
	if w.notify, err = newNotifier(); err != nil {
		w.warn(err)
		return w
	}
	go w.forwardEvents()
	return w
}

func (w *watcher) forwardEvents() {
	for {
		select {
		case event, open := <-w.notify.Events:
			if !open {
				return
			}
			// Ignore our own temporary files, or a write that keeps failing would keep waking us, and the
			// plugin's log, which changes with every pod.
			if tempName.MatchString(event.Name) || strings.HasPrefix(filepath.Base(event.Name), netconf.LogFile) {
				continue
			}
		case _, open := <-w.notify.Errors: // events were lost, so anything may have changed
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

// watchDirs watches the configured directories, and the drop-ins' folders, and those that files' symbolic
// links lead to. It reports whether any of them was not being watched before.
func (w *watcher) watchDirs(c Config, conf Dir) bool {
	if w.notify == nil {
		return false
	}
	dirs := []string{c.BinDir, c.ConfDir, c.Entry.RunDir, filepath.Dir(c.TokenFile), filepath.Dir(c.CAFile)}
	for _, f := range conf.Files {
		dirs = append(dirs, filepath.Dir(f.Path))
		if f.TakesDropIns {
			dirs = append(dirs, filepath.Join(c.ConfDir, f.Network))
		}
	}
	watched := w.notify.WatchList()
	for _, dir := range dirs {
		dir = filepath.Clean(dir)
		if !slices.Contains(watched, dir) {
			if err := w.notify.Add(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
				w.warn(err)
			}
		}
	}
	return len(w.notify.WatchList()) > len(watched)
}

// wait returns when a watched directory changes, wake is signalled, the timeout passes or ctx ends.
func (w *watcher) wait(ctx context.Context, wake <-chan struct{}, timeout time.Duration) {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-time.After(timeout):
	case <-w.changed:
		time.Sleep(debounce)
	}
}

func (w *watcher) close() {
	if w.notify != nil {
		w.notify.Close()
	}
}
