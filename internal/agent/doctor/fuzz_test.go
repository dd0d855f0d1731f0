package doctor

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/BurntSushi/toml"
)

// FuzzRuntimeConfiguration checks that the directories in containerd's and CRI-O's last file are the ones that
// count, whatever the file before it holds.
func FuzzRuntimeConfiguration(f *testing.F) {
	f.Add("version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".cni]\nmax_conf_num = 0\nbin_dir = \"/opt/cni/bin\"", "/etc/cni/net.d", "/home/kubernetes/bin", 2)
	f.Add("version = 3\n[plugins.'io.containerd.cri.v1.runtime'.cni]\nbin_dirs = ['/a', '/b']", "/var/lib/rancher/k3s/agent/etc/cni/net.d/", "../bin", 1)
	f.Add("[crio.network]\nnetwork_dir = 1\nplugin_dirs = [", "/etc/kubernetes/cni/net.d", "/var/lib/cni/bin\"\n", -1)
	dir := f.TempDir()
	first, last := filepath.Join(dir, "crio.conf"), filepath.Join(dir, "crio.conf.d", "10-last.conf")
	if err := os.Mkdir(filepath.Dir(last), 0o700); err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, earlier, confDir, binDir string, maxConfNum int) {
		if confDir == "" || !utf8.ValidString(confDir) || !utf8.ValidString(binDir) {
			return
		}
		type table = map[string]any
		text, err := toml.Marshal(table{
			"imports": []string{first},
			"plugins": table{"io.containerd.cri.v1.runtime": table{"cni": table{"conf_dir": confDir, "bin_dirs": []string{binDir}, "max_conf_num": maxConfNum}}},
			"crio":    table{"network": table{"network_dir": confDir, "plugin_dirs": []string{binDir}}},
		})
		if err != nil {
			t.Fatal(err)
		}
		for path, content := range map[string][]byte{first: []byte(earlier), last: text} {
			if err := os.WriteFile(path, content, 0o600); err != nil {
				t.Fatal(err)
			}
		}
		var c containerd
		_, _ = c.read(first) // it may be damaged
		if imports, err := c.read(last); err != nil || !slices.Equal(imports, []string{first}) || c.maxConfNum != maxConfNum {
			t.Errorf("containerd has %+v and imports %q (%v), from\n%s", c, imports, err, text)
		}
		for runtime, dirs := range map[string]runtimeDirs{"containerd": c.runtimeDirs, "CRI-O": readCRIO(dir)} {
			if got := dirs.platforms(); len(got) != 1 || got[0].confDir != filepath.Clean(confDir) || got[0].binDir != filepath.Clean(binDir) {
				t.Errorf("%s has %+v, from\n%s", runtime, got, text)
			}
		}
	})
}

// FuzzContainerdArguments checks that each way to name containerd's configuration gives that file.
func FuzzContainerdArguments(f *testing.F) {
	f.Add("/etc/k0s/containerd.toml", "--log-level\x00debug")
	f.Add("a=b", "--config")
	f.Fuzz(func(t *testing.T, path, others string) {
		rest := strings.Split(others, "\x00")
		configArgument(rest)
		for _, naming := range [][]string{{"--config", path}, {"-c", path}, {"--config=" + path}, {"-config=" + path}} {
			if args := slices.Concat([]string{"containerd"}, naming, rest); configArgument(args) != path {
				t.Errorf("%q gives %q", args, configArgument(args))
			}
		}
	})
}
