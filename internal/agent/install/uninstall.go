package install

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// LockForUninstall takes the Lock, asking a running agent to give it up and to install nothing more.
func LockForUninstall(ctx context.Context, c Config) (io.Closer, error) {
	// An agent without inotify sees the request at its next poll.
	ctx, cancel := context.WithTimeout(ctx, c.Poll+10*time.Second)
	defer cancel()
	defer clearUninstallRequest(c.Entry.RunDir)
	var requestErr error
	lock, err := Lock(ctx, c.Entry.RunDir, func() {
		if !uninstallRequested(c.Entry.RunDir) {
			requestErr = requestUninstall(c.Entry.RunDir)
		}
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, errors.Join(remedy.Wrap(fmt.Errorf("the node's agent does not let go of %s", c.Entry.RunDir), "stop it and run this again"), requestErr)
	}
	return lock, err
}

// Uninstall gives the primary CNI its files back as they were, and calls done with this process's path
// for each file that it changes. The binary stays unless purge is set, because runtimes call it to
// delete the pods that it added. The caller holds the Lock.
func Uninstall(c Config, purge bool, done func(what string)) error {
	removeTempFiles(c)
	err := errors.Join(c.applyAll(Dir.removals, done), c.checkDamagedFiles())
	if err != nil {
		return err // a block that is left without its binary or kubeconfig would stop pods from starting
	}
	paths := []string{c.KubeconfigPath(), filepath.Join(c.Entry.RunDir, agentapi.SocketFile)}
	if purge {
		logs, _ := filepath.Glob(filepath.Join(c.Entry.RunDir, netconf.LogFile+"*")) // fails only on a bad pattern
		paths = append(append(paths, logs...), filepath.Join(c.BinDir, netconf.Type), filepath.Join(c.BinDir, netconf.DropInType))
	}
	for _, path := range paths {
		if removed, err := remove(path); err != nil {
			return err
		} else if removed {
			done("removed " + path)
		}
	}
	return nil
}

// applyAll makes the changes that follow from the directory's content, and calls done with this process's
// path for each. If another program writes a file meanwhile, it reads the directory and starts again.
func (c Config) applyAll(changes func(Dir) []change, done func(what string)) (err error) {
	for range maxAttempts {
		var dir Dir
		if dir, err = c.ReadDir(); err != nil {
			return err
		}
		for _, ch := range changes(dir) {
			// Later changes rely on earlier ones, so the first failure ends the attempt.
			if err = c.apply(ch); err != nil {
				break
			}
			done(ch.description + " " + filepath.Join(c.ConfDir, ch.name))
		}
		if !errors.Is(err, errConcurrentWrite) {
			break
		}
	}
	return err
}

// checkDamagedFiles fails if a file that cannot be parsed mentions the plugin, since a runtime may still
// be using what that file said before.
func (c Config) checkDamagedFiles() error {
	dir, _ := c.ReadDir() // applyAll reports that failure
	var errs []error
	for _, f := range dir.Files {
		if f.Kind == conflist.Damaged && len(f.Entries) == 0 && bytes.Contains(f.Data, []byte(`"`+netconf.Type+`"`)) {
			cause := fmt.Errorf("%s names %s but cannot be loaded: %w", filepath.Join(c.ConfDir, f.Name), netconf.Type, f.Err)
			errs = append(errs, remedy.Wrap(cause, "fix or remove it, then run install-cni uninstall"))
		}
	}
	return errors.Join(errs...)
}
