package doctor

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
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

func (c Config) binaryDirectory(h host, files []install.ConfFile) Check {
	dir := c.Install.HostBinDir
	primary, _ := c.Install.Primary(files) // without one there is nothing to look for
	holdsPrimary := func(has func(program string) bool) bool { return slices.ContainsFunc(primary.Plugins, has) }
	current := func(p platform) bool { return p.binDir == filepath.Clean(dir) }
	remedy := h.suggest(current, func(p platform) bool {
		return holdsPrimary(func(program string) bool { return h.has(filepath.Join(p.binDir, program)) })
	}, "set cniBinDir to the runtime's bin_dir (containerd) or one of its plugin_dirs (CRI-O)")
	if err := unix.Access(c.Install.BinDir, unix.W_OK); err != nil {
		return fail(fmt.Sprintf("%s cannot be written: %v", dir, err), remedy)
	}
	if len(primary.Plugins) > 0 && !holdsPrimary(func(program string) bool { return exists(filepath.Join(c.Install.BinDir, program)) }) {
		return fail(fmt.Sprintf("%s has none of the primary CNI's programs (%s), so it is probably not where the runtime looks", dir, strings.Join(primary.Plugins, ", ")), remedy)
	}
	return pass("%s", dir)
}

func (c Config) runtimeFile(files []install.ConfFile) Check {
	if !c.Install.Chained {
		return skip("the plugin is not chained: Multus calls it for pods that name its NetworkAttachmentDefinition")
	}
	if !slices.ContainsFunc(files, isForeign) {
		return skip("there is no primary CNI's file")
	}
	if first := files[0]; first.Kind == conflist.Damaged {
		return fail(fmt.Sprintf("the runtime uses %s, which cannot be loaded: %v", first.Name, first.Err), "restart the primary CNI to have it rewritten, or remove it")
	}
	return pass("the runtime uses %s, the first by name", files[0].Name)
}

func (c Config) entry(files []install.ConfFile) Check {
	withEntry := slices.DeleteFunc(slices.Clone(files), func(f install.ConfFile) bool { return len(f.Entries) == 0 })
	if !c.Install.Chained {
		at := slices.IndexFunc(withEntry, func(f install.ConfFile) bool { return f.Name == c.Install.StandaloneName() })
		if at < 0 {
			return fail(c.Install.StandaloneName()+" is missing, or has no entry", restartAgent)
		}
		return c.entryIn(withEntry[at])
	}
	_, blocked := c.Install.Primary(files)
	switch {
	case len(withEntry) > 0 && withEntry[0].Name == files[0].Name:
		return c.entryIn(files[0])
	case blocked != nil:
		return fromError(Fail, fmt.Errorf("the runtime loads no entry: %w", blocked))
	case len(withEntry) == 0:
		return fail(files[0].Name+" has no entry", restartAgent)
	}
	unused := fmt.Sprintf("the entry is in %s, but the runtime uses %s", withEntry[0].Name, files[0].Name)
	switch {
	case c.Install.ConfName == "":
		return fail(unused, restartAgent)
	case files[0].Kind == conflist.Multus:
		return warn(unused+", which is Multus's", "unless that delegates to the former, install with chained=false, provider=multus")
	}
	return fail(unused, "clear cniConfFileName, or set it to "+files[0].Name)
}

func (c Config) entryIn(f install.ConfFile) Check {
	if len(f.Entries) > 1 {
		return fail(fmt.Sprintf("%s has %d entries", f.Name, len(f.Entries)), restartAgent)
	}
	got, err := netconf.Parse(f.Entries[0])
	// The log level comes from the agent's arguments, which this command does not see.
	want := c.Install.Entry
	want.LogLevel, want.CNIVersion, want.Kubeconfig = got.LogLevel, got.CNIVersion, c.Install.KubeconfigPath()
	if err != nil || !reflect.DeepEqual(got, want) {
		return fail("the entry in "+f.Name+" differs from the agent's settings", restartAgent)
	}
	return pass("%s has the entry", f.Name)
}

func (c Config) binary(ctx context.Context) Check {
	installed, name := filepath.Join(c.Install.BinDir, netconf.Type), filepath.Join(c.Install.HostBinDir, netconf.Type)
	if !exists(installed) {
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
