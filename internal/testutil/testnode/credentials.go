package testnode

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"testing"
	"time"
)

// authority is a cluster's certificate authority.
type authority struct {
	template *x509.Certificate
	key      *ecdsa.PrivateKey
}

func newAuthority(t testing.TB) *authority {
	t.Helper()
	key, _ := newKey(t)
	return &authority{
		template: &x509.Certificate{Subject: pkix.Name{CommonName: "test node"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign},
		key:      key,
	}
}

func newKey(t testing.TB) (key *ecdsa.PrivateKey, asPEM string) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	check(t, err)
	return key, string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
}

func (a *authority) sign(t testing.TB, cert x509.Certificate, key *ecdsa.PrivateKey) (asPEM string) {
	t.Helper()
	cert.NotBefore, cert.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(0, 0, 7)
	der, err := x509.CreateCertificate(rand.Reader, &cert, a.template, key.Public(), a.key)
	check(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

// credentials returns a node's files: the authority's certificate, a key that signs tokens, and for the
// administrator and the kubelet a kubeconfig and a certificate that is good for both serving and calling.
func (a *authority) credentials(t testing.TB, n *Node) map[string]string {
	t.Helper()
	files := map[string]string{"pki/ca.crt": a.sign(t, *a.template, a.key)}
	_, files["pki/tokens.key"] = newKey(t)
	for who, subject := range map[string]pkix.Name{
		"admin":   {Organization: []string{"system:masters"}, CommonName: "admin"},
		"kubelet": {Organization: []string{"system:nodes"}, CommonName: "system:node:" + n.Name},
	} {
		key, keyPEM := newKey(t)
		files["pki/"+who+".key"] = keyPEM
		files["pki/"+who+".crt"] = a.sign(t, x509.Certificate{
			Subject:     subject,
			IPAddresses: []net.IP{net.ParseIP(n.addresses.ip4), net.ParseIP(n.addresses.ip6), net.ParseIP(apiService)},
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		}, key)
		files[who+".conf"] = fmt.Sprintf(kubeconfig, who)
	}
	return files
}
