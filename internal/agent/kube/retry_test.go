package kube_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
)

// The clock is synctest's, so ten minutes take no time.
func TestRetryPacesItself(t *testing.T) {
	for name, tc := range map[string]struct {
		err             error
		retryable       bool
		atLeast, atMost int
	}{
		"an outage is retried every 7.5 to 15 s": {errors.New("down"), true, 40, 88},
		"a longer Retry-After wins":              {apierrors.NewTooManyRequests("busy", 250), true, 3, 3},
		"a final error is not retried":           {errors.New("refused"), false, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
				defer cancel()
				attempts := 0
				err := kube.Retry(ctx, func() error { attempts++; return tc.err }, func(error) bool { return tc.retryable })
				if !errors.Is(err, tc.err) || attempts < tc.atLeast || attempts > tc.atMost {
					t.Errorf("got %v after %d attempts, want %d to %d", err, attempts, tc.atLeast, tc.atMost)
				}
			})
		})
	}
}
