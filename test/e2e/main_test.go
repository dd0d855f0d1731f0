//go:build e2e

// Package e2e tests the product on a real node; see internal/testutil/testnode. Its tests share one node, and
// so run one at a time.
package e2e

import (
	"os"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testnode"
)

func TestMain(m *testing.M) { os.Exit(testnode.Main(m)) }
