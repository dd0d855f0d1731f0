package testnode

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	_ "embed"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/mesh-capture/istio-cni/internal/image"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

//go:embed node.sh
var script string

// PrimaryFile is the name of the primary CNI's file in NetDir, and PrimaryConfig its content.
const (
	PrimaryFile   = "10-primary.conflist"
	PrimaryConfig = `{
  "cniVersion": "1.0.0",
  "name": "primary",
  "plugins": [
    {
      "type": "ptp",
      "ipam": {
        "type": "host-local",
        "ranges": [[{"subnet": "198.51.100.0/24"}], [{"subnet": "2001:db8:2::/64"}]],
        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]
      }
    }
  ]
}
`
)

// Without CAP_SYS_RESOURCE nothing may lower oom_score_adj or raise a limit, so neither daemon tries.
// A collected image could never be pulled again, so the kubelet collects none.
const (
	containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "` + StandInImage + `"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
`
	kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: pki/ca.crt}}
tlsCertFile: pki/kubelet.crt
tlsPrivateKeyFile: pki/kubelet.key
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: %s
maxOpenFiles: %d
clusterDNS: [` + IP4 + `]
clusterDomain: cluster.local
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
`
	kubeconfig = `apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: %[1]s}}]
clusters: [{name: test, cluster: {server: "https://` + IP4 + `:6443", certificate-authority: pki/ca.crt}}]
users: [{name: %[1]s, user: {client-certificate: pki/%[1]s.crt, client-key: pki/%[1]s.key}}]
`
)

// writeFiles gives the node's directory all that node.sh reads.
func (n *Node) writeFiles(t testing.TB) {
	t.Helper()
	for _, dir := range []string{"pki", "net.d", "cni-bin", "log"} {
		check(t, os.Mkdir(filepath.Join(n.Dir, dir), 0o755))
	}
	oomScore, err := os.ReadFile("/proc/self/oom_score_adj")
	check(t, err)
	var openFiles syscall.Rlimit
	check(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &openFiles))

	files := credentials(t)
	files["node.sh"] = script
	files["containerd.toml"] = containerdConfig
	files["kubelet.yaml"] = fmt.Sprintf(kubeletConfig, strings.TrimSpace(string(oomScore)), openFiles.Max)
	for file, text := range files {
		check(t, os.WriteFile(filepath.Join(n.Dir, file), []byte(text), 0o600))
	}
	n.restoreConfig(t)
	for _, plugin := range []string{"ptp", "host-local", "loopback", "portmap", "bridge"} {
		check(t, os.Symlink(filepath.Join(pluginDir, plugin), filepath.Join(n.BinDir, plugin)))
	}
	standIn := testenv.Build(t, "./internal/testutil/testnode/standin")
	check(t, os.Symlink(standIn, filepath.Join(n.Dir, "standin")))
	writeStandInImage(t, filepath.Join(n.Dir, "standin.tar"), standIn)
}

func writeStandInImage(t testing.TB, archive, standIn string) {
	t.Helper()
	layer := image.Layer{"/tmp": image.TempDir()}
	check(t, layer.AddProgram("/bin/standin", standIn))
	check(t, layer.AddProgram("/bin/busybox", testenv.Program(t, "busybox")))
	for _, applet := range []string{"sh", "sleep", "true", "false", "cat", "echo", "ls", "id"} {
		layer["/bin/"+applet] = image.Link("busybox")
	}
	img, err := image.Build(runtime.GOARCH, v1.Config{Entrypoint: []string{"/bin/standin"}, Cmd: []string{"pause"}, Env: []string{"PATH=/bin"}}, layer)
	check(t, err)
	check(t, image.Save(archive, name.MustParseReference(StandInImage).(name.Tag), img))
}

// credentials returns a CA, the key that signs tokens, and for the administrator and the kubelet a
// kubeconfig and a certificate that is good for both serving and calling.
func credentials(t testing.TB) map[string]string {
	t.Helper()
	files := map[string]string{}
	newKey := func(who string) *ecdsa.PrivateKey {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		check(t, err)
		der, err := x509.MarshalECPrivateKey(key)
		check(t, err)
		files["pki/"+who+".key"] = string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
		return key
	}
	newKey("tokens")
	caKey := newKey("ca")
	ca := &x509.Certificate{Subject: pkix.Name{CommonName: "test node"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	sign := func(who string, cert *x509.Certificate, key *ecdsa.PrivateKey) {
		cert.NotBefore, cert.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(0, 0, 7)
		der, err := x509.CreateCertificate(rand.Reader, cert, ca, key.Public(), caKey)
		check(t, err)
		files["pki/"+who+".crt"] = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	}
	sign("ca", ca, caKey)
	for who, subject := range map[string]pkix.Name{
		"admin":   {Organization: []string{"system:masters"}, CommonName: "admin"},
		"kubelet": {Organization: []string{"system:nodes"}, CommonName: "system:node:" + Name},
	} {
		sign(who, &x509.Certificate{
			Subject:     subject,
			IPAddresses: []net.IP{net.ParseIP(IP4), net.ParseIP(IP6), net.ParseIP(apiService)},
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		}, newKey(who))
		files[who+".conf"] = fmt.Sprintf(kubeconfig, who)
	}
	return files
}
