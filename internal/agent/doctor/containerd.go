package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/BurntSushi/toml"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
)

// containerdConfig is the part of containerd's config.toml that says how many networks each pod gets.
// The plugin's name differs between the versions of the format, and the rest does not.
type containerdConfig struct {
	Imports []string `toml:"imports"`
	Plugins map[string]struct {
		CNI struct {
			MaxConfNum *int `toml:"max_conf_num"`
		} `toml:"cni"`
	} `toml:"plugins"`
}

// maxConfNum checks that containerd does not load both a single plugin's file and our copy of it. There
// is nothing to check on a node with no such copy.
func (c Config) maxConfNum(dir install.Dir) []Check {
	at := slices.IndexFunc(dir.Files, func(f install.ConfFile) bool {
		_, hasCopy := dir.File(conflist.SiblingName(f.Name))
		return f.Kind == conflist.Single && hasCopy && !f.Parked
	})
	if at < 0 {
		return nil
	}
	name := dir.Files[at].Name
	const fix = "set cniConfRename=true"
	limit, known := readMaxConfNum(c.ProcDir)
	loaded := slices.DeleteFunc(slices.Clone(dir.Files), func(f install.ConfFile) bool { return f.Parked })
	switch {
	case !known:
		return []Check{skip(fmt.Sprintf("no containerd's configuration can be read; if its max_conf_num is not 1, it loads %s and our copy of it, so %s", name, fix))}
	case limit <= 0 || slices.IndexFunc(loaded, func(f install.ConfFile) bool { return f.Name == name }) < limit:
		return []Check{fail(fmt.Sprintf("containerd's max_conf_num is %d, so it loads both %s and our copy of it, and pods get that network twice", limit, name), fix)}
	}
	return []Check{pass("containerd loads our copy of %s, and not the original", name)}
}

// readMaxConfNum finds the node's containerd among its processes, and reads its setting. Zero is no limit.
func readMaxConfNum(procDir string) (limit int, known bool) {
	processes, _ := filepath.Glob(filepath.Join(procDir, "[0-9]*")) // it fails only on a bad pattern
	for _, process := range processes {
		cmdline, _ := os.ReadFile(filepath.Join(process, "cmdline")) // the process may have ended
		args := strings.Split(strings.TrimRight(string(cmdline), "\x00"), "\x00")
		if filepath.Base(args[0]) != "containerd" {
			continue
		}
		// resolve turns a path of containerd's into one of ours. A relative one starts from the folder base.
		resolve := func(base, path string) string {
			if filepath.IsAbs(path) {
				return filepath.Join(process, "root", path)
			}
			return filepath.Join(base, path)
		}
		main := resolve(filepath.Join(process, "cwd"), configArgument(args))
		limit = 1
		imports, err := readContainerdConfig(main, &limit)
		if err != nil && !os.IsNotExist(err) {
			continue
		}
		for _, pattern := range imports {
			paths, _ := filepath.Glob(resolve(filepath.Dir(main), pattern))
			for _, path := range paths {
				_, _ = readContainerdConfig(path, &limit) // containerd has loaded it, so it has been changed since
			}
		}
		if _, err := os.Stat(filepath.Join(process, "root")); err == nil {
			return limit, true
		}
	}
	return 0, false
}

// configArgument returns the file that containerd was started with.
func configArgument(args []string) string {
	for i, arg := range args {
		name, value, joined := strings.Cut(arg, "=")
		if name := strings.TrimLeft(name, "-"); name != "config" && name != "c" {
			continue
		}
		if joined {
			return value
		}
		if i+1 < len(args) {
			return args[i+1]
		}
	}
	return "/etc/containerd/config.toml"
}

// readContainerdConfig sets limit if the file does, and returns the files that it imports.
func readContainerdConfig(path string, limit *int) (imports []string, err error) {
	var config containerdConfig
	_, err = toml.DecodeFile(path, &config)
	for _, plugin := range config.Plugins {
		if plugin.CNI.MaxConfNum != nil {
			*limit = *plugin.CNI.MaxConfNum
		}
	}
	return config.Imports, err
}
