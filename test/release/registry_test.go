//go:build release

package release

import (
	"context"
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"golang.org/x/crypto/bcrypt"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

const (
	user, password = "publisher", "only-for-this-test"

	registryConfig = `version: 0.1
log: {level: error, accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: %q}}
http: {addr: %q}
`
)

// registry is Debian's docker-registry on loopback. It asks for a login.
type registry struct {
	address string
	// loginDir has the config.json that `docker login` would write.
	loginDir string
	dir      string
}

func startRegistry(t *testing.T) *registry {
	t.Helper()
	free := must(net.Listen("tcp", "127.0.0.1:0"))
	check(t, free.Close())
	// Not TMPDIR: that may lie in a directory that the node replaces.
	r := &registry{address: free.Addr().String(), loginDir: t.TempDir(), dir: must(os.MkdirTemp("/tmp", "registry-"))}
	t.Cleanup(func() { check(t, os.RemoveAll(r.dir)) })

	public, users := fmt.Sprintf(registryConfig, filepath.Join(r.dir, "data"), r.address), filepath.Join(r.dir, "htpasswd")
	for file, text := range map[string]string{
		filepath.Join(r.dir, "public.yaml"):  public,
		filepath.Join(r.dir, "private.yaml"): public + fmt.Sprintf("auth: {htpasswd: {realm: test, path: %q}}\n", users),
		users:                                user + ":" + string(must(bcrypt.GenerateFromPassword([]byte(password), bcrypt.MinCost))),
		filepath.Join(r.loginDir, "config.json"): fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`,
			r.address, base64.StdEncoding.EncodeToString([]byte(user+":"+password))),
	} {
		check(t, os.WriteFile(file, []byte(text), 0o600))
	}
	testenv.Daemon(t, "docker-registry", "serve", filepath.Join(r.dir, "private.yaml"))
	r.await(t, new(net.Dialer).DialContext)
	return r
}

// serveOn gives a node the same repositories at the same address, with no login. A node has a loopback of its own.
func (r *registry) serveOn(t *testing.T, n *testnode.Node) {
	t.Helper()
	testenv.Start(t, n.Command(testenv.Program(t, "docker-registry"), "serve", filepath.Join(r.dir, "public.yaml")))
	r.await(t, n.Dial)
}

func (r *registry) await(t *testing.T, dial func(ctx context.Context, network, address string) (net.Conn, error)) {
	t.Helper()
	testnode.Eventually(t, "the registry to listen", func() error {
		conn, err := dial(t.Context(), "tcp", r.address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

var loggedIn = remote.WithAuth(&authn.Basic{Username: user, Password: password})
