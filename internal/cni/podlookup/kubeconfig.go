package podlookup

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"
)

// kubeconfig is the part of the format that a node's credential uses. client-go's reader alone would
// add 2 ms to every pod's start.
type kubeconfig struct {
	CurrentContext string `yaml:"current-context"`
	Contexts       []struct {
		Name    string
		Context struct{ Cluster, User string }
	}
	Clusters []struct {
		Name    string
		Cluster cluster
	}
	Users []struct {
		Name string
		User user
	}
}

type cluster struct {
	Server     string
	ServerName string `yaml:"tls-server-name"`
	ProxyURL   string `yaml:"proxy-url"`
	Insecure   bool   `yaml:"insecure-skip-tls-verify"`
	CAFile     string `yaml:"certificate-authority"`
	CAData     string `yaml:"certificate-authority-data"`
}

type user struct {
	Token     string
	TokenFile string `yaml:"tokenFile"`
	CertFile  string `yaml:"client-certificate"`
	CertData  string `yaml:"client-certificate-data"`
	KeyFile   string `yaml:"client-key"`
	KeyData   string `yaml:"client-key-data"`
}

// credential is where the API server is, and how to prove who we are to it.
type credential struct {
	server, token string
	transport     *http.Transport
}

func loadCredential(path string) (credential, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return credential{}, err
	}
	var config kubeconfig
	if err := yaml.Unmarshal(data, &config); err != nil {
		// The parser's message can quote the file, token included.
		return credential{}, fmt.Errorf("%s is not a kubeconfig", path)
	}
	c, u := config.current()
	if c.Server == "" {
		return credential{}, fmt.Errorf("%s names no server in its current context", path)
	}
	files := fileReader{dir: filepath.Dir(path)}
	ca, cert, key := files.read(c.CAData, c.CAFile), files.read(u.CertData, u.CertFile), files.read(u.KeyData, u.KeyFile)
	if u.Token == "" {
		u.Token = string(files.read("", u.TokenFile))
	}

	// The plugin inherits the runtime's HTTPS_PROXY, which is meant for pulling images. So the environment
	// is ignored, and only the kubeconfig's proxy-url sets a proxy.
	transport := &http.Transport{DisableKeepAlives: true, DisableCompression: true,
		TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12, ServerName: c.ServerName, InsecureSkipVerify: c.Insecure}}
	errs := files.errs
	if c.ProxyURL != "" {
		proxy, err := url.Parse(c.ProxyURL)
		transport.Proxy, errs = http.ProxyURL(proxy), append(errs, err)
	}
	if ca != nil {
		transport.TLSClientConfig.RootCAs = x509.NewCertPool()
		if !transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(ca) {
			errs = append(errs, errors.New("its certificate authority holds no certificate"))
		}
	}
	if cert != nil {
		pair, err := tls.X509KeyPair(cert, key)
		transport.TLSClientConfig.Certificates, errs = []tls.Certificate{pair}, append(errs, err)
	}
	if err := errors.Join(errs...); err != nil {
		return credential{}, fmt.Errorf("%s: %w", path, err)
	}
	return credential{strings.TrimSuffix(c.Server, "/"), strings.TrimSpace(u.Token), transport}, nil
}

// current returns the cluster and the user that the current context names.
func (k kubeconfig) current() (c cluster, u user) {
	for _, context := range k.Contexts {
		if context.Name != k.CurrentContext {
			continue
		}
		for _, named := range k.Clusters {
			if named.Name == context.Context.Cluster {
				c = named.Cluster
			}
		}
		for _, named := range k.Users {
			if named.Name == context.Context.User {
				u = named.User
			}
		}
	}
	return c, u
}

// fileReader reads the values that a kubeconfig gives either inline, in base64, or as a path, which
// is relative to dir. It collects its errors, so that the caller can report them all at once.
type fileReader struct {
	dir  string
	errs []error
}

func (r *fileReader) read(inline, file string) (data []byte) {
	var err error
	switch {
	case inline != "":
		data, err = base64.StdEncoding.DecodeString(inline)
	case filepath.IsAbs(file):
		data, err = os.ReadFile(file)
	case file != "":
		data, err = os.ReadFile(filepath.Join(r.dir, file))
	}
	r.errs = append(r.errs, err)
	return data
}
