package podlookup

import (
	"math"
	"math/big"
	"net/http"
	"strings"
	"testing"
	"time"
)

// FuzzRetryAfter checks that no header gives a negative pause, and that a number gives its seconds, however large.
func FuzzRetryAfter(f *testing.F) {
	const date = "Thu, 01 Jan 2026 00:00:00 GMT"
	for _, seed := range []string{"", "1", "32", "-1", "99999999999999999999", "Thu, 01 Jan 2026 00:00:05 GMT", "Fri, 31 Dec 9999 23:59:59 GMT"} {
		f.Add(seed, date)
	}
	f.Fuzz(func(t *testing.T, value, date string) {
		response := &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {value}, "Date": {date}}}
		got := retryAfter(response)
		if got < 0 {
			t.Errorf("%q gives %v", value, got)
		}
		if seconds, isNumber := new(big.Int).SetString(value, 10); isNumber && strings.Trim(value, "0123456789") == "" {
			want := time.Duration(math.MaxUint32)
			if seconds.BitLen() <= 32 {
				want = time.Duration(seconds.Int64())
			}
			if got != want*time.Second {
				t.Errorf("%q gives %v", value, got)
			}
		}
	})
}
