package install

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// Preflight says why this Config could not be installed, as far as that can be told without writing. An
// agent that waits to take over from a working one runs it, so that a rollout with a wrong setting halts.
func (c Config) Preflight() error {
	if _, err := c.programs(); err != nil {
		return err
	}
	if _, err := c.Credential(); err != nil {
		return err
	}
	for _, dir := range []string{c.BinDir, c.ConfDir} {
		if err := unix.Access(dir, unix.W_OK); err != nil {
			return writeError(dir, err)
		}
	}
	dir, err := c.ReadDir()
	if err != nil {
		return err
	}
	if err := c.plan(dir, situation{}).blocked; err != nil {
		return err
	}
	// The working agent's plugin, or the primary CNI's, shows that the runtime looks there.
	programs := []string{netconf.Type}
	for _, f := range dir.Others() {
		programs = append(programs, f.Plugins...)
	}
	if !slices.ContainsFunc(programs, func(name string) bool {
		_, err := os.Lstat(filepath.Join(c.BinDir, name))
		return err == nil
	}) {
		return remedy.Wrap(fmt.Errorf("%s has neither %s nor the primary CNI's programs, so it is probably not where the runtime looks", c.HostBinDir, netconf.Type),
			"set cniBinDir to the runtime's bin_dir (containerd) or one of its plugin_dirs (CRI-O)")
	}
	return nil
}
