package enrol_test

import "testing"

func TestCollectionsArePutOffOnlyWhilePodsAreEnrolled(t *testing.T) {
	const percent = "go_gc_gogc_percent"
	n := newNode(t)
	n.start("GOGC=")
	web := n.create("web", "ambient").newSandbox()
	n.Eventually("an ADD raises "+percent, func() bool {
		n.Must(web.add())
		return n.agent.Metric(percent) == 200
	})
	n.agent.WaitMetric(percent, 50)
}
