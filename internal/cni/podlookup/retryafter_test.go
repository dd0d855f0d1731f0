package podlookup

import (
	"math"
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

func TestRetryAfter(t *testing.T) {
	const serverNow = "Mon, 02 Jan 2006 15:04:05 GMT"
	for _, tc := range []struct {
		name        string
		code        int
		value, date string
		want        time.Duration
	}{
		{"seconds on a 429", 429, "5", serverNow, 5 * time.Second},
		{"seconds on a 5xx", 503, "1", serverNow, time.Second},
		{"any other status asks for no pause", 403, "5", serverNow, 0},
		{"no header", 429, "", serverNow, 0},
		{"a negative number", 429, "-5", serverNow, 0},
		{"neither a number nor a date", 429, "soon", serverNow, 0},
		{"a huge number does not wrap around", 429, "99999999999999999999", serverNow, math.MaxUint32 * time.Second},
		{"a date counts from the server's clock", 503, "Mon, 02 Jan 2006 15:04:12 GMT", serverNow, 7 * time.Second},
		{"a date in the past", 503, "Mon, 02 Jan 2006 15:04:00 GMT", serverNow, 0},
		{"a date counts from the node's clock if the server sends none", 503, "Sat, 01 Jan 2000 00:00:09 GMT", "", 9 * time.Second},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { // here the clock stands at the start of 2000
				response := &http.Response{StatusCode: tc.code, Header: http.Header{"Retry-After": {tc.value}, "Date": {tc.date}}}
				if got := retryAfter(response); got != tc.want {
					t.Errorf("got %v, want %v", got, tc.want)
				}
			})
		})
	}
}
