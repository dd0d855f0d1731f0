package recipe

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/mesh-capture/istio-cni/internal/image"
)

// iptables is both flavours of it, for both IP families, with what they load and nothing else.
func iptables(ctx context.Context, arch, cache string) (image.Layer, error) {
	packages, err := image.Download(ctx, cache, arch,
		"iptables", "libxtables12", "libip4tc2", "libip6tc2", "libmnl0", "libnftnl11", "libnetfilter-conntrack3", "libnfnetlink0",
		"libc6", "netbase", "base-files")
	if err != nil {
		return nil, err
	}
	layer, err := packages.Select(
		"/usr/sbin/xtables-*-multi",
		"/usr/sbin/ip*tables-nft*",
		"/usr/sbin/ip*tables-legacy*",
		"/usr/lib/*/xtables/libxt_*.so",
		"/usr/lib/*/xtables/libip*t_*.so",
		"/etc/protocols",
		"/etc/os-release",
		"/usr/lib/os-release",
	)
	if err != nil {
		return nil, err
	}
	// The owner match looks up even a numeric user, and must never wait for the network to do it.
	layer["/etc/nsswitch.conf"] = image.Text("passwd: files\ngroup: files\nprotocols: files\nhosts: files dns\n")
	layer["/etc/passwd"] = image.Text("root:x:0:0::/:/nonexistent\nistio-proxy:x:1337:1337::/:/nonexistent\n")
	layer["/etc/group"] = image.Text("root:x:0:\nistio-proxy:x:1337:\n")
	layer["/run"] = image.File{Mode: fs.ModeDir | 0o755} // for xtables.lock
	layer["/var/run"] = image.Link("../run")
	layer["/tmp"] = image.TempDir()
	return layer, nil
}

// publicRoots is the bundle of certificate authorities with which the controller checks a download's server.
func publicRoots(ctx context.Context, arch, cache string) (image.Layer, error) {
	// A download replaces the packages in its cache, so this one has its own.
	packages, err := image.Download(ctx, filepath.Join(cache, "roots"), arch, "ca-certificates", "base-files")
	if err != nil {
		return nil, err
	}
	// Without os-release, a scanner cannot tell whose packages these are.
	layer, err := packages.Select("/usr/share/ca-certificates/mozilla/*.crt", "/etc/os-release", "/usr/lib/os-release")
	if err != nil {
		return nil, err
	}
	// The package joins them only when it is installed.
	var bundle strings.Builder
	for _, name := range slices.Sorted(maps.Keys(layer)) {
		if path.Ext(name) == ".crt" {
			fmt.Fprintf(&bundle, "%s\n", bytes.TrimSpace(layer[name].Data))
			delete(layer, name)
		}
	}
	layer["/etc/ssl/certs/ca-certificates.crt"] = image.Text(bundle.String())
	return layer, nil
}
