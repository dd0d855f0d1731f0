package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/kube"
	"github.com/mesh-capture/istio-cni/internal/cni/conflist"
	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

const (
	// multusDefaultDir is where Multus looks for the file of a NetworkAttachmentDefinition that has no spec.
	multusDefaultDir = "/etc/cni/multus/net.d"
	// openShiftRuntimeDir is where OpenShift's CRI-O finds Multus.
	openShiftRuntimeDir = "/etc/kubernetes/cni/net.d"
	attachmentName      = "NetworkAttachmentDefinition default/" + netconf.Type
)

// attachment is the network that istiod asks Multus for, in each mesh pod, when its provider is multus.
var attachment = kube.Target{
	Resource:  schema.GroupVersionResource{Group: "k8s.cni.cncf.io", Version: "v1", Resource: "network-attachment-definitions"},
	Namespace: "default", Name: netconf.Type,
}

// multus checks the way from a pod's annotation to the plugin's standalone file: Multus must be the
// runtime's plugin, the NetworkAttachmentDefinition must exist, and the file must be where Multus looks.
func (c Config) multus(ctx context.Context, client *kube.Client, h host, dir install.Dir) []Check {
	multus, seen := c.findMultus(h, dir)
	if c.Install.Chained && multus == nil {
		return nil
	}
	ownConfig, err := readAttachment(ctx, client)
	if c.Install.Chained {
		if err != nil || ownConfig {
			return nil
		}
		return []Check{warn(attachmentName+" exists, but the plugin is chained and has no file for it, so a pod that asks for that network fails",
			"set provider=default here and pilot.cni.provider=default in istiod, or else chained=false")}
	}
	var definition Check
	switch {
	case apierrors.IsNotFound(err):
		definition = fail(attachmentName+" does not exist, so Multus fails each pod that asks for it", "set provider=multus")
	case apierrors.IsForbidden(err):
		definition = warn("the agent may not read "+attachmentName, "set provider=multus, which creates it and allows that")
	case err != nil:
		definition = fromError(Fail, fmt.Errorf("%s cannot be read: %w", attachmentName, err))
	case ownConfig:
		return []Check{warn(attachmentName+" has a configuration of its own, so Multus ignores the agent's settings", "remove its spec")}
	default:
		definition = pass("%s exists", attachmentName)
	}
	return []Check{definition, c.multusDirectory(dir, multus, seen)}
}

func (c Config) multusDirectory(dir install.Dir, multus *conflist.MultusConfig, seen bool) Check {
	ours, theirs := filepath.Clean(c.Install.HostConfDir), multusDefaultDir
	if multus != nil {
		theirs = filepath.Clean(cmp.Or(multus.ConfDir, theirs))
	}
	damaged := slices.IndexFunc(dir.Files, func(f install.ConfFile) bool {
		return f.Kind == conflist.Damaged && f.Name < c.Install.StandaloneName()
	})
	// Thick Multus runs in a container, which may have the node's directories below a prefix.
	switch same := strings.HasSuffix(theirs, ours); {
	case multus == nil && seen:
		return fail("the runtime does not use Multus, and nothing else calls a plugin that is not chained", "install Multus, or set chained=true and provider=default")
	case !same && multus == nil:
		return warn(fmt.Sprintf("the plugin's file is in %s, and Multus looks in %s unless its confDir is set", ours, theirs), "set cniConfDir to Multus's confDir")
	case !same:
		return fail(fmt.Sprintf("the plugin's file is in %s, but Multus looks for it in %s", ours, theirs), "set cniConfDir="+theirs+", or chained=true and provider=default")
	case damaged >= 0:
		f := dir.Files[damaged]
		return fail(fmt.Sprintf("Multus stops at %s, which cannot be loaded: %v", f.Name, f.Err), "fix or remove it")
	}
	return pass("Multus looks in %s", theirs)
}

// findMultus returns Multus's settings from the runtime's directory, which with chained=false is seldom
// the one that the agent mounts. seen is whether any runtime's directory could be read.
func (c Config) findMultus(h host, mounted install.Dir) (multus *conflist.MultusConfig, seen bool) {
	var dirs []install.Dir
	if c.Install.Chained || filepath.Clean(c.Install.HostConfDir) != multusDefaultDir {
		dirs = append(dirs, mounted)
	}
	if h.root != "" && !c.Install.Chained {
		hostDirs := []string{openShiftRuntimeDir}
		for _, p := range platforms {
			hostDirs = append(hostDirs, p.confDir)
		}
		for _, hostDir := range slices.DeleteFunc(hostDirs, func(dir string) bool { return dir == multusDefaultDir }) {
			dir, _ := install.Config{ConfDir: filepath.Join(h.root, hostDir), HostConfDir: hostDir}.ReadDir() // most do not exist
			dirs = append(dirs, dir)
		}
	}
	for _, dir := range dirs {
		for _, f := range dir.Others() {
			if f.Multus != nil {
				return f.Multus, true
			}
			seen = true
		}
	}
	return nil, seen && h.root != ""
}

// readAttachment reports whether the NetworkAttachmentDefinition has a configuration of its own.
func readAttachment(ctx context.Context, client *kube.Client) (ownConfig bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	var raw runtime.Unknown
	if err := client.Get(ctx, attachment, &raw); err != nil {
		return false, err
	}
	var definition struct {
		Spec struct {
			Config string `json:"config"`
		} `json:"spec"`
	}
	err = json.Unmarshal(raw.Raw, &definition)
	return definition.Spec.Config != "", err
}
