package install

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"os"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// kubeconfig has the names that Istio's has.
const kubeconfig = `# Written by install-cni for the istio-cni plugin. Edits are undone.
apiVersion: v1
kind: Config
clusters:
- name: local
  cluster:
    server: %q
    %s
users:
- name: istio-cni
  user:
    token: %q
contexts:
- name: istio-cni-context
  context:
    cluster: local
    user: istio-cni
current-context: istio-cni-context
`

// Credential reads the agent's token and CA from their files. The plugin's kubeconfig holds a copy of them.
func (c Config) Credential() (kube.Credential, error) {
	read := func(path string) ([]byte, error) {
		data, err := os.ReadFile(path)
		if err == nil && len(bytes.TrimSpace(data)) == 0 {
			err = fmt.Errorf("%s is empty", path)
		}
		if err != nil {
			return nil, remedy.Wrap(fmt.Errorf("read the service account: %w", err), "give the pod automountServiceAccountToken: true")
		}
		return data, nil
	}
	token, err := read(c.TokenFile)
	credential := kube.Credential{Token: string(bytes.TrimSpace(token)), Insecure: c.SkipTLSVerify}
	if err == nil && !c.SkipTLSVerify {
		credential.CA, err = read(c.CAFile)
	}
	return credential, err
}

func (in *Installer) syncKubeconfig() error {
	c := in.config
	credential, err := c.Credential()
	if err != nil {
		return err
	}
	trust := "certificate-authority-data: " + base64.StdEncoding.EncodeToString(credential.CA)
	if credential.Insecure {
		trust = "insecure-skip-tls-verify: true"
	}
	content := fmt.Appendf(nil, kubeconfig, c.Server, trust, credential.Token)
	if holds(c.KubeconfigPath(), content, c.KubeconfigMode) {
		return nil
	}
	if err := replace(c.KubeconfigPath(), bytes.NewReader(content), c.KubeconfigMode); err != nil {
		return err
	}
	in.wrote("wrote", c.KubeconfigPath())
	return nil
}
