package printable

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"
)

// FuzzText checks that nothing unsafe gets through, that safe text and values in JSON stay as they are, and that a
// name cannot add a line to a plain error.
func FuzzText(f *testing.F) {
	for _, seed := range []string{"", "shop/web-0", "a\nb\tc", "\x1b[2J\u009b\u202e\u2028", "\xff\xc3", "é\U000e0001\\x1b"} {
		f.Add(seed, uint8(3))
	}
	f.Fuzz(func(t *testing.T, text string, limit uint8) {
		isSafe := func(s string) bool { return utf8.ValidString(s) && !strings.ContainsFunc(s, Unsafe) }
		if line := Line(text); !isSafe(line) || isSafe(text) && line != text {
			t.Errorf("%q is shown as %q", text, line)
		}
		shown := Error(errors.Join(fmt.Errorf("pod %s: %w", text, errors.New(text)), errors.New("second")))
		if !isSafe(strings.ReplaceAll(shown, "\n", "")) {
			t.Errorf("an error with %q is shown as %q", text, shown)
		}
		if shown := Error(errors.New(text)); !isSafe(shown) {
			t.Errorf("the error %q is shown as %q", text, shown)
		}
		if !utf8.ValidString(text) {
			return
		}
		if short := Truncate(text, int(limit)); len(short) > int(limit) || !utf8.ValidString(short) || !strings.HasPrefix(text, short) {
			t.Errorf("%q is cut to %q", text, short)
		}
		var out bytes.Buffer
		var back string
		if err := json.NewEncoder(JSONWriter(&out)).Encode(text); err != nil || json.Unmarshal(out.Bytes(), &back) != nil || back != text || !isSafe(strings.TrimSpace(out.String())) {
			t.Errorf("%q is written as %q (%v)", text, &out, err)
		}
	})
}
