// Package layout checks the shape of the tree. The order of imports is checked by depguard, in .golangci.yml.
package layout

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// maxInternalFolders keeps a listing of internal/ short enough to show the architecture.
const maxInternalFolders = 16

func TestInternalHasFewFolders(t *testing.T) {
	entries, err := os.ReadDir(filepath.Join(testenv.RepoRoot(t), "internal"))
	if err != nil {
		t.Fatal(err)
	}
	var folders []string
	for _, entry := range entries {
		if entry.IsDir() {
			folders = append(folders, entry.Name())
		}
	}
	if len(folders) > maxInternalFolders {
		t.Errorf("internal/ has %d folders, and may have %d; put the new package inside the layer that it belongs to: %v",
			len(folders), maxInternalFolders, folders)
	}
}
