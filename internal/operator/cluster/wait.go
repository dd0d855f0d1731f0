package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/mesh-capture/istio-cni/internal/operator/api"
)

// Pending is the error of a step that would have waited, under Options.NoWait.
type Pending string

func (p Pending) Error() string { return string(p) }

// IsPending reports whether err is, or wraps, a Pending.
func IsPending(err error) bool {
	_, ok := errors.AsType[Pending](err)
	return ok
}

var errTimeout = errors.New("gave up waiting")

func timedOut(err error) bool { return errors.Is(err, errTimeout) }

// await calls check until it returns nothing to wait for. An error from check counts as something
// to wait for, since an API server may restart during a long rollout, unless it is a *failure.
func await(ctx context.Context, component api.ComponentName, options Options, check func() (string, error)) error {
	deadline := time.Now().Add(options.Timeout)
	for pause := 100 * time.Millisecond; ; pause = min(2*time.Second, pause*5/4) {
		waiting, err := check()
		_, failed := errors.AsType[*failure](err)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case failed:
			return err
		case err != nil:
			waiting = err.Error()
		case waiting == "":
			return nil
		}
		if options.NoWait {
			return Pending(waiting)
		}
		if !time.Now().Before(deadline) {
			return fmt.Errorf("%w: %s", errTimeout, waiting)
		}
		options.report(component, Working, "%s", waiting)
		select {
		case <-ctx.Done():
		case <-time.After(min(pause, time.Until(deadline))):
		}
	}
}

var awaitedKinds = []schema.GroupVersionKind{daemonSetKind, deploymentKind, statefulSetKind, jobKind, crdKind, namespaceKind}

func awaited(o client.Object) bool {
	return slices.ContainsFunc(awaitedKinds, func(kind schema.GroupVersionKind) bool { return isKind(o, kind) })
}

// awaitReady waits until those of a component's objects that are of awaitedKinds are ready. It stops
// early if one has failed for good. Then, as after a timeout, its error says what holds up each pod.
func (c *Client) awaitReady(ctx context.Context, component api.ComponentName, objects []client.Object, options Options) error {
	left := slices.DeleteFunc(slices.Clone(objects), func(o client.Object) bool { return !awaited(o) })
	var unready []*unstructured.Unstructured
	err := await(ctx, component, options, func() (string, error) {
		var lines []string
		var still []client.Object
		unready = nil
		for _, o := range left {
			live, err := c.live(ctx, o)
			if err != nil {
				return "", err
			}
			why := whyNotReady(live)
			if why == "" {
				continue
			}
			lines, still = append(lines, fmt.Sprintf("%s: %s", refOf(o), why)), append(still, o)
			if live == nil {
				continue
			}
			if err := c.checkNotFailed(ctx, live, objects); err != nil {
				return "", err
			}
			unready = append(unready, live)
		}
		left = still
		return strings.Join(lines, "; "), nil
	})
	if failed, ok := errors.AsType[*failure](err); ok {
		return withReasons(err, c.reasons(ctx, failed.workload))
	}
	if timedOut(err) {
		return withReasons(err, c.reasons(ctx, unready...))
	}
	return err
}
