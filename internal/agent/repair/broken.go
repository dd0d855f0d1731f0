package repair

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/kubeclient"
	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
)

// A replacement that is broken too gets deleted in its turn, so each workload has a budget.
const (
	deleteBudget = 5
	deleteWindow = 10 * time.Minute
)

// failure returns the failed validation that the pod has not yet got past, if there is one. As in Istio
// it must be of the run before the current one, so the container has been restarted at least once.
func (c Config) failure(pod *podcache.Pod) *podcache.Exit {
	if c.Annotation != "" && !pod.Marked {
		return nil
	}
	for _, s := range pod.Init {
		if (c.InitContainer == "" || s.Name == c.InitContainer) && !s.Now.Succeeded() && s.Last != nil &&
			(c.ExitCode == 0 || s.Last.Code == c.ExitCode) && (c.Message == "" || strings.TrimSpace(s.Last.Message) == strings.TrimSpace(c.Message)) {
			return s.Last
		}
	}
	return nil
}

func (c Config) validated(pod *podcache.Pod) bool {
	return slices.ContainsFunc(pod.Init, func(s podcache.InitStatus) bool { return s.Name == c.InitContainer && s.Now.Succeeded() })
}

func podPath(t *tracked, subresource ...string) string {
	return kubeclient.Path(kubeclient.Core, t.pod.Metadata.Namespace, append([]string{"pods", t.pod.Metadata.Name}, subresource...)...)
}

func (c *Controller) deleteBroken(ctx context.Context, t *tracked) {
	if !c.installed() {
		t.due = time.Now().Add(time.Second) // its replacement would be broken too
		return
	}
	workload := t.pod.Metadata.Namespace + "/" + t.pod.Workload
	if recent := c.deletions[workload]; len(recent) >= deleteBudget {
		c.say(t, reasonDeleteLimit, fmt.Sprintf("the pod fails validation, but %d pods of %s were deleted on this node within %d minutes, so it has to wait; run install-cni doctor in the node's istio-cni-node pod",
			deleteBudget, t.pod.Workload, int(deleteWindow.Minutes())))
		return
	}
	preconditions := object{"uid": t.pod.Metadata.UID, "resourceVersion": t.pod.ResourceVersion}
	err := c.client.Send(ctx, http.MethodDelete, podPath(t), object{"preconditions": preconditions})
	if c.concludeRequest(t, err, reasonDelete, "deleted") {
		c.deletions[workload] = append(c.deletions[workload], time.Now())
	}
}

func (c *Controller) forgetOldDeletions() {
	for workload, times := range c.deletions {
		c.deletions[workload] = slices.DeleteFunc(times, func(at time.Time) bool { return time.Since(at) > deleteWindow })
		if len(c.deletions[workload]) == 0 {
			delete(c.deletions, workload)
		}
	}
}

func (c *Controller) labelBroken(ctx context.Context, t *tracked) {
	if t.pod.Labelled {
		c.metrics.count(Label, resultSkip)
		t.settled = true
		return
	}
	// The UID cannot change, so the patch fails on a successor with the same name.
	patch := object{"metadata": object{"uid": t.pod.Metadata.UID, "labels": object{c.config.LabelKey: c.config.LabelValue}}}
	err := c.client.Send(ctx, http.MethodPatch, podPath(t, "status"), patch)
	c.concludeRequest(t, err, reasonLabel, "labelled "+c.config.LabelKey+"="+c.config.LabelValue)
}

// concludeRequest reports whether the request took effect.
func (c *Controller) concludeRequest(t *tracked, err error, reason, done string) bool {
	const broken = "the pod fails validation because it started without capture, "
	switch code := kubeclient.Code(err); {
	case err == nil:
		c.metrics.count(c.config.Mode, resultSuccess)
		c.say(t, reason, broken+"and was "+done)
		t.settled = true
	case code == http.StatusNotFound, code == http.StatusConflict:
		// The pod has changed or gone, which the watch will tell us.
	default:
		c.failed(t, reason, fmt.Sprintf(broken+"and could not be %s: %v; check the agent's RBAC, or delete the pod", done, err))
	}
	return err == nil
}
