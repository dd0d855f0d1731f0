package recipe

import (
	"bytes"
	"context"
	"crypto/x509"
	"debug/elf"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/mesh-capture/istio-cni/internal/image"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// The labels that say which base image an image was built on.
const (
	BaseNameLabel   = "org.opencontainers.image.base.name"
	BaseDigestLabel = "org.opencontainers.image.base.digest"
)

// extensions are the matches and targets of iptables that the rules of either mode use.
var extensions = []string{
	"standard", "tcp", "udp", "multiport", "owner", "mark", "connmark", "conntrack", "set",
	"REDIRECT", "TPROXY", "MARK", "CONNMARK", "CT", "SNAT",
}

// rootBundles are the files in which Go looks for the public certificate authorities.
var rootBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
	"/etc/pki/tls/cacert.pem", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/cert.pem",
}

// baseImage is what our programs would find in a container of a base image.
type baseImage struct {
	arch  string
	files image.Layer
	path  []string
}

// startFromBase keeps the base's files and variables. Its user, command and labels describe another program, and go.
func (d *Draft) startFromBase(ctx context.Context, base string, logins authn.Keychain) error {
	img, config, err := pull(ctx, base, d.Arch, logins)
	if err != nil {
		return err
	}
	files, err := image.Files(img)
	if err != nil {
		return fmt.Errorf("read the base image %s: %w", base, err)
	}
	digest, err := img.Digest()
	if err != nil {
		return fmt.Errorf("read the base image %s: %w", base, err)
	}

	directories := slices.Clone(d.recipe.path)
	var env []string
	for _, variable := range config.Env {
		list, isPath := strings.CutPrefix(variable, "PATH=")
		if !isPath {
			env = append(env, variable)
			continue
		}
		for dir := range strings.SplitSeq(list, ":") {
			if path.IsAbs(dir) && !slices.Contains(directories, dir) {
				directories = append(directories, dir)
			}
		}
	}
	if err := d.recipe.checkBase(baseImage{arch: d.Arch, files: files, path: directories}); err != nil {
		return fmt.Errorf("the base image %s: %w", base, err)
	}
	d.system = img
	d.config.Env = append(env, "PATH="+strings.Join(directories, ":"))
	d.config.Labels[BaseNameLabel], d.config.Labels[BaseDigestLabel] = base, digest.String()
	return nil
}

func pull(ctx context.Context, base, arch string, logins authn.Keychain) (v1.Image, v1.Config, error) {
	ref, err := name.ParseReference(base)
	if err != nil || !namesRegistry(base) {
		return nil, v1.Config{}, fmt.Errorf("the base image %q is not a full reference; write it like registry.example.com/base/iptables:1.8", base)
	}
	img, err := remote.Image(ref, remote.WithContext(ctx), remote.WithAuthFromKeychain(logins), remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch}))
	if err != nil {
		return nil, v1.Config{}, remedy.Wrap(fmt.Errorf("pull the base image %s: %w", base, err),
			"check its name, your login to its registry, and that it is built for linux/%s", arch)
	}
	file, err := img.ConfigFile()
	if err != nil {
		return nil, v1.Config{}, fmt.Errorf("read the base image %s: %w", base, err)
	}
	// The library chooses a platform only from an index, and returns a lone image whatever it is for.
	if file.OS != "linux" || file.Architecture != arch {
		return nil, v1.Config{}, fmt.Errorf("the base image %s is for %s/%s only; choose one that is also built for linux/%s", base, file.OS, file.Architecture, arch)
	}
	return img, file.Config, nil
}

// checkIptables asks for both flavours, since only the node can tell which of them it uses.
func checkIptables(base baseImage) error {
	const advice = "choose one with the nft and legacy flavours of iptables and ip6tables, or leave BASE unset to take them from Debian's packages"
	var missing, libraries []string
	for _, program := range []string{"iptables-nft", "iptables-legacy", "ip6tables-nft", "ip6tables-legacy"} {
		for _, name := range []string{program, program + "-save", program + "-restore"} {
			at, ok := base.lookPath(name)
			if !ok {
				missing = append(missing, name)
				continue
			}
			loaded, err := base.load(at)
			if err != nil {
				return remedy.Wrap(err, advice)
			}
			libraries = append(libraries, loaded...)
		}
	}
	if len(missing) > 0 {
		return remedy.Wrap(fmt.Errorf("its PATH has no %s", strings.Join(missing, ", ")), advice)
	}
	// A static iptables has its extensions built in.
	if !slices.ContainsFunc(libraries, func(name string) bool { return strings.HasPrefix(name, "libxtables.so") }) {
		return nil
	}
	for _, extension := range extensions {
		at, ok := base.findExtension(extension)
		if !ok {
			missing = append(missing, extension)
		} else if _, err := base.load(at); err != nil {
			return remedy.Wrap(err, advice)
		}
	}
	if len(missing) > 0 {
		return remedy.Wrap(fmt.Errorf("its iptables lacks the extensions %s", strings.Join(missing, ", ")), "choose one with all of the xtables directory")
	}
	return nil
}

func checkRoots(base baseImage) error {
	for _, at := range rootBundles {
		if bundle, ok := base.files.Open(at); ok && x509.NewCertPool().AppendCertsFromPEM(bundle.Data) {
			return nil
		}
	}
	return fmt.Errorf("it has no certificate authorities in %s or its like, so the controller could download no charts; "+
		"name an image that has them with OPERATOR_BASE", rootBundles[0])
}

func (b baseImage) lookPath(program string) (string, bool) {
	for _, dir := range b.path {
		at := path.Join(dir, program)
		if file, ok := b.files.Open(at); ok && file.Mode&0o111 != 0 {
			return at, true
		}
	}
	return "", false
}

// findExtension also takes the name under which older releases of iptables keep the NAT targets.
func (b baseImage) findExtension(extension string) (string, bool) {
	if at, ok := b.files.Find("libxt_" + extension + ".so"); ok {
		return at, true
	}
	return b.files.Find("libipt_" + extension + ".so")
}

// load checks that the file at a path would load, and returns the shared libraries that it needs.
func (b baseImage) load(at string) ([]string, error) {
	file, _ := b.files.Open(at)
	if program, err := elf.NewFile(bytes.NewReader(file.Data)); err == nil && program.Machine != Machines[b.arch] {
		return nil, fmt.Errorf("%s is for %v, and not for %s", at, program.Machine, b.arch)
	}
	return b.files.Libraries(at)
}
