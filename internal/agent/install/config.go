// Package install puts three things on a node, keeps them there, and removes them again: the plugin's
// binary, its kubeconfig, and its block in the CNI configuration (a netconf.Entry). It needs no API server.
//
// The CNI configuration belongs to the primary CNI, the one that gives pods their network, which may
// rewrite its file at any moment and takes no lock. So this package never loses a write of the primary
// CNI's, and uninstalling gives back the same bytes. Package conflist works out the text of each file;
// this package decides which files to change, and does the I/O.
package install

import (
	"io/fs"
	"path/filepath"
	"time"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// DefaultStandaloneName sorts after any primary CNI's file, so that no runtime takes it for the pod network.
const DefaultStandaloneName = "YYY-istio-cni.conf"

// Config is the wanted state of a node. Paths are as this process sees them, inside its container,
// unless the field's name starts with Host.
type Config struct {
	// SourceDir holds the programs to copy to BinDir.
	SourceDir, BinDir string
	ConfDir           string
	// HostBinDir and HostConfDir are BinDir and ConfDir as the node sees them.
	HostBinDir, HostConfDir string

	// ConfName is the file to edit or create; empty means the one that the runtime uses.
	ConfName string
	// Chained adds the plugin to the primary CNI's network. Otherwise it gets a file of its own, for Multus to use.
	Chained bool
	// RenameSingle moves a single plugin's file out of the runtime's sight while our list stands in for it.
	// A containerd whose max_conf_num is above 1 would load both, and give each pod that network twice.
	RenameSingle bool
	// ConfMode is the mode of the files that we create in ConfDir.
	ConfMode fs.FileMode
	// Entry is the plugin's block. Its RunDir is also where the kubeconfig and the lock are.
	Entry netconf.Entry

	// Server is the API server's URL.
	Server string
	// TokenFile and CAFile are copied into the kubeconfig. With SkipTLSVerify, CAFile is not read.
	TokenFile, CAFile string
	SkipTLSVerify     bool
	KubeconfigMode    fs.FileMode

	// Poll is how often the node is checked when no file event arrives.
	Poll time.Duration
}

// KubeconfigPath is where the plugin's credential goes.
func (c Config) KubeconfigPath() string { return filepath.Join(c.Entry.RunDir, netconf.KubeconfigFile) }

// Stage is one part of an installation.
type Stage int

// The stages, in order. The plugin's block comes last because the runtime starts calling the plugin as
// soon as it sees the block, and by then the binary and the kubeconfig must be there.
const (
	// StageWait means that no write failed, but the installer is waiting for another program, as when
	// the primary CNI has not yet written its file.
	StageWait Stage = iota
	StageBinaries
	StageKubeconfig
	StageEntry
)

// Status is the outcome of one Sync.
type Status struct {
	// Err is nil when the node is as wanted.
	Err error
	// Stage is where Err arose.
	Stage Stage
	// Wrote is whether a file had to change.
	Wrote bool
}
