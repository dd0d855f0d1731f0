package remedy

import (
	"errors"
	"fmt"
	"io/fs"
	"testing"
)

func TestSplit(t *testing.T) {
	denied := Wrap(fs.ErrPermission, "grant %s", "NET_ADMIN")
	for _, tc := range []struct {
		name                   string
		err                    error
		message, cause, remedy string
	}{
		{"a remedy follows its cause", denied, "permission denied; grant NET_ADMIN", "permission denied", "grant NET_ADMIN"},
		{"context stays with the cause", fmt.Errorf("pod a/b: %w (twice)", denied),
			"pod a/b: permission denied; grant NET_ADMIN (twice)", "pod a/b: permission denied (twice)", "grant NET_ADMIN"},
		{"a semicolon in a cause starts no remedy", errors.New(`file "a; b" is empty`), `file "a; b" is empty`, `file "a; b" is empty`, ""},
		{"a semicolon in a remedy does not end it", New("it is full", "drain it; then retry"), "it is full; drain it; then retry", "it is full", "drain it; then retry"},
		{"the outermost remedy wins", Wrap(denied, "recreate the pod"),
			"permission denied; grant NET_ADMIN; recreate the pod", "permission denied; grant NET_ADMIN", "recreate the pod"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			if cause, remedy := Split(tc.err); tc.err.Error() != tc.message || cause != tc.cause || remedy != tc.remedy {
				t.Errorf("got %q, split into %q and %q", tc.err, cause, remedy)
			}
		})
	}
}

func TestWrapKeepsTheCause(t *testing.T) {
	if err := Wrap(fs.ErrPermission, "run as root"); !errors.Is(err, fs.ErrPermission) {
		t.Errorf("%v does not unwrap to its cause", err)
	}
	if err := Wrap(nil, "run as root"); err != nil {
		t.Errorf("success became the error %v", err)
	}
}
