// Package install keeps the plugin's binary, its kubeconfig and its entry in the CNI configuration on
// a node, and takes them away again. It needs no API server.
package install

import (
	"io/fs"
	"path/filepath"
	"time"

	"github.com/mesh-capture/istio-cni/internal/cni/netconf"
)

// DefaultStandaloneName sorts after any primary's file, so that no runtime takes it for the pod network.
const DefaultStandaloneName = "YYY-istio-cni.conf"

// Config is the wanted state of a node. Paths are as this process sees them, unless they say Host.
type Config struct {
	// SourceDir holds the programs to copy to BinDir.
	SourceDir, BinDir string
	ConfDir           string
	// HostBinDir and HostConfDir are BinDir and ConfDir as the node sees them.
	HostBinDir, HostConfDir string

	// ConfName is the file to edit or create; empty means the one that the runtime uses.
	ConfName string
	Chained  bool
	// ConfMode is that of files that we create in ConfDir.
	ConfMode fs.FileMode
	// Entry also names the run directory.
	Entry netconf.Entry

	// Server is the API server's URL.
	Server string
	// TokenFile and CAFile are copied into the kubeconfig. With SkipTLSVerify, CAFile is not read.
	TokenFile, CAFile string
	SkipTLSVerify     bool
	KubeconfigMode    fs.FileMode

	// Poll is the longest wait between two looks at the node.
	Poll time.Duration
}

// KubeconfigPath is where the plugin's credential goes.
func (c Config) KubeconfigPath() string { return filepath.Join(c.Entry.RunDir, netconf.KubeconfigFile) }

// Stage is one part of an installation.
type Stage int

// The stages, in order. The entry comes last because the runtime acts on it at once.
const (
	// StageWait is for when nothing failed, but something else must happen first.
	StageWait Stage = iota
	StageBinaries
	StageKubeconfig
	StageEntry
)

// Status is the outcome of a look at the node.
type Status struct {
	// Err is nil when the node is as wanted.
	Err error
	// Stage is where Err arose.
	Stage Stage
	// Wrote is whether a file had to change.
	Wrote bool
}
