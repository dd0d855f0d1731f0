package podlookup

import (
	"errors"
	"net/http"
	"strconv"
	"time"
)

// retryAfter returns the pause that a 429 or 5xx response asks for, or zero if it asks for none.
//
// kube-apiserver always gives whole seconds: 1 to 32 with a 429 from priority and fairness and, while
// it shuts down, 5 with a 429 or 1 with a 503. A proxy in front of it may give a date.
func retryAfter(response *http.Response) time.Duration {
	if response.StatusCode != http.StatusTooManyRequests && response.StatusCode < http.StatusInternalServerError {
		return 0
	}
	value := response.Header.Get("Retry-After")
	// A number that is out of range comes back as the largest of 32 bits, which still fits a Duration.
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		return time.Duration(seconds) * time.Second
	}
	until, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	// The date is by the server's clock, which the node's may not match.
	now, err := http.ParseTime(response.Header.Get("Date"))
	if err != nil {
		now = time.Now().Truncate(time.Second)
	}
	return max(0, until.Sub(now))
}
