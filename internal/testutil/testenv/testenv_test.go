package testenv

import (
	"os"
	"path/filepath"
	"testing"
)

func TestASkipIsRecordedForTheSummary(t *testing.T) {
	log := filepath.Join(t.TempDir(), "skips")
	t.Setenv("CI", "")
	t.Setenv("ISTIO_CNI_SKIP_LOG", log)
	Program(&skipRecorder{TB: t}, "no-such-program")
	want := "needs the program no-such-program; hack/deps installs it, or you can put it on PATH\t" + packageDir + "\n"
	if got, _ := os.ReadFile(log); string(got) != want || filepath.Base(packageDir) != "testenv" {
		t.Errorf("the skip log holds %q", got)
	}
}

func TestASkipFailsUnderCI(t *testing.T) {
	t.Setenv("CI", "true")
	t.Setenv("ISTIO_CNI_SKIP_LOG", "")
	recorder := &skipRecorder{TB: t}
	Skip(recorder, "anything")
	if !recorder.failed {
		t.Error("the test was only skipped")
	}
}

type skipRecorder struct {
	testing.TB
	failed bool
}

func (r *skipRecorder) Fatalf(string, ...any) { r.failed = true }
func (r *skipRecorder) Skip(...any)           {}
