package cluster

import (
	"errors"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation"
)

// The tests of packages cli and controller run this package against a real API server.

func TestWhichRecordsAreTheSameInstall(t *testing.T) {
	file := Owner{Name: "mesh", Namespace: "istio-system", Revision: "default"}
	stored := Owner{Name: "mesh", Namespace: "istio-system", Revision: "default", Stored: true}
	unnamed := Owner{Namespace: "istio-system", Revision: "mesh"}
	for _, tc := range []struct {
		name  string
		owner Owner
		user  user
		want  bool
	}{
		{"a file and its stored self", file, stored.user(), true},
		{"a stored resource and its file", stored, file.user(), true},
		{"a stored resource before its revision was edited", stored, user{"mesh", "istio-system", "old"}, true},
		{"a file's other revision", file, user{"mesh", "istio-system", "old"}, false},
		{"a name and a revision that give one label", file, unnamed.user(), false},
		{"another namespace", stored, user{"mesh", "other", "default"}, false},
	} {
		if got := tc.owner.is(tc.user); got != tc.want {
			t.Errorf("%s: got %v, want %v", tc.name, got, tc.want)
		}
	}
}

func TestLongNamesFitALabelAndStayApart(t *testing.T) {
	long := strings.Repeat("a.", 100)
	a, b := labelValue(long+"a"), labelValue(long+"b")
	if problems := validation.IsValidLabelValue(a); len(problems) > 0 || a == b {
		t.Errorf("got %q and %q: %v", a, b, problems)
	}
}

func TestOnlyALowerReleaseIsOlder(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"1.9.0", "1.10.0"}: true, {"v1.21", "1.22.1"}: true,
		{"1.22.0-distroless", "1.22.0"}: false, {"latest", "1.22.0"}: false, {"1.22.0", ""}: false,
	} {
		if got := older(pair[0], pair[1]); got != want {
			t.Errorf("older(%q, %q) = %v", pair[0], pair[1], got)
		}
	}
}

func TestAPlanDoesNotPrintASecret(t *testing.T) {
	before, after := stub(secretKind, "a", "b"), stub(secretKind, "a", "b")
	after.Object["data"] = map[string]any{"key": "c2VjcmV0"}
	if lines := differences(before, after, false); len(lines) != 1 || strings.Contains(lines[0], "c2VjcmV0") {
		t.Errorf("got %q", lines)
	}
}

func TestReasonsAreCappedWithACount(t *testing.T) {
	text := withReasons(errors.New("unready"), make([]string, reasonLimit+7)).Error()
	if !strings.HasSuffix(text, "and 7 more") || strings.Count(text, "\n") != reasonLimit+1 {
		t.Errorf("got %q", text)
	}
}
