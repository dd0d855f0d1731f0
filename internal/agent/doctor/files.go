package doctor

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/agent/hostdir"
	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// isForeign is true of a file that the agent did not create.
func isForeign(f install.ConfFile) bool { return !f.Ours() }

func (c Config) configDirectory(h host, files []install.ConfFile, err error) Check {
	dir := c.Install.HostConfDir
	current := func(p platform) bool { return p.confDir == filepath.Clean(dir) }
	remedy := h.suggest(current, func(p platform) bool { return h.hasConfigIn(p.confDir) },
		"install a primary CNI, or set cniConfDir to the runtime's conf_dir (containerd) or network_dir (CRI-O)")
	if err != nil {
		return fromError(Fail, err)
	}
	if c.Install.Chained && !slices.ContainsFunc(files, isForeign) {
		return fail(dir+" has no primary CNI's configuration, so it is probably not the directory that the runtime reads", remedy)
	}
	if err := unix.Access(c.Install.ConfDir, unix.W_OK); err != nil {
		return fail(fmt.Sprintf("%s cannot be written: %v", dir, err), "mount it writable, and give the agent DAC_OVERRIDE")
	}
	if len(h.likelyPlatforms) > 0 && !slices.ContainsFunc(h.likelyPlatforms, current) {
		return warn(dir+" is not where this kind of node usually keeps its CNI configuration", "unless the runtime is set to read it, "+remedy)
	}
	return pass("%s", dir)
}

func (c Config) binaryDirectory(h host, chosen []install.ConfFile) Check {
	dir := c.Install.HostBinDir
	var programs []string
	for _, f := range chosen {
		programs = append(programs, f.Plugins...)
	}
	holdsPrimary := func(has func(program string) bool) bool { return slices.ContainsFunc(programs, has) }
	current := func(p platform) bool { return p.binDir == filepath.Clean(dir) }
	remedy := h.suggest(current, func(p platform) bool {
		return holdsPrimary(func(program string) bool { return h.has(filepath.Join(p.binDir, program)) })
	}, "set cniBinDir to the runtime's bin_dir (containerd) or one of its plugin_dirs (CRI-O)")
	if err := unix.Access(c.Install.BinDir, unix.W_OK); err != nil {
		return fail(fmt.Sprintf("%s cannot be written: %v", dir, err), remedy)
	}
	if len(programs) > 0 && !holdsPrimary(func(program string) bool { return hostdir.Exists(filepath.Join(c.Install.BinDir, program)) }) {
		return fail(fmt.Sprintf("%s has none of the primary CNI's programs (%s), so it is probably not where the runtime looks", dir, strings.Join(programs, ", ")), remedy)
	}
	return pass("%s", dir)
}

// binaries checks the plugin under each name that the configuration may call it by.
func (c Config) binaries(ctx context.Context, dir install.Dir) []Check {
	checks := []Check{c.binary(ctx, netconf.Type)}
	if slices.ContainsFunc(dir.DropIns, func(d install.DropIn) bool { return d.Data != nil }) {
		checks = append(checks, c.binary(ctx, netconf.DropInType))
	}
	return checks
}

func (c Config) binary(ctx context.Context, program string) Check {
	installed, name := filepath.Join(c.Install.BinDir, program), filepath.Join(c.Install.HostBinDir, program)
	if !hostdir.Exists(installed) {
		return fail(name+" is missing, so no pod can start while the entry is loaded", restartAgent)
	}
	// What is not the image's own file is not run.
	if !install.SameProgram(filepath.Join(c.Install.SourceDir, netconf.Type), installed) {
		return fail(name+" is not this agent's version of the plugin", "remove any other istio-cni DaemonSet from the node, then delete this pod")
	}
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	// With no CNI_COMMAND, a plugin prints its name and version.
	plugin := exec.CommandContext(ctx, installed)
	plugin.Env = []string{}
	about, err := plugin.CombinedOutput()
	if err != nil {
		return fail(fmt.Sprintf("%s does not run: %v", name, err), "set cniBinDir to a directory that is not mounted noexec")
	}
	line, _, _ := bytes.Cut(about, []byte("\n"))
	return pass("%s is the image's: %s", name, line)
}
