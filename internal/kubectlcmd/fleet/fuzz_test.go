package fleet

import (
	"bytes"
	"errors"
	"strings"
	"testing"
)

// FuzzFailure checks that whatever an agent prints in place of a report becomes an error of one short line.
func FuzzFailure(f *testing.F) {
	for _, seed := range []string{"", `Error: unknown command "status" for "install-cni"`, "panic: x\n\ngoroutine 1 [running]:\r\n", strings.Repeat("é", maxErrorBytes)} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, printed []byte) {
		err := Failure(printed)
		if errors.Is(err, ErrUnknownCommand) != bytes.Contains(printed, []byte("unknown command")) {
			t.Errorf("%q gives %v", printed, err)
		}
		if text := err.Error(); strings.ContainsAny(text, "\r\n") || len(text) > maxErrorBytes+len("it printed no report: ") {
			t.Errorf("%q gives %q", printed, text)
		}
	})
}
