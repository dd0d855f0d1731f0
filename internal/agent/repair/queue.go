package repair

import (
	"slices"

	"k8s.io/client-go/util/workqueue"
)

// newQueue returns a work queue of pods' UIDs that hands out starting pods first, because their
// validation is counting down. isStarting is called with the queue's lock held.
func newQueue(isStarting func(uid string) bool) workqueue.TypedDelayingInterface[string] {
	ordered := workqueue.NewTypedWithConfig(workqueue.TypedQueueConfig[string]{Queue: &startingFirst{isStarting: isStarting}})
	return workqueue.NewTypedDelayingQueueWithConfig(workqueue.TypedDelayingQueueConfig[string]{Queue: ordered})
}

// startingFirst is the order of the work queue, which does the locking and removes duplicates.
type startingFirst struct {
	isStarting       func(uid string) bool
	starting, others []string
}

func (q *startingFirst) Len() int { return len(q.starting) + len(q.others) }

func (q *startingFirst) Push(uid string) {
	if q.isStarting(uid) {
		q.starting = append(q.starting, uid)
	} else {
		q.others = append(q.others, uid)
	}
}

// Touch is called for a pod that is added while it waits. It may have begun to start again.
func (q *startingFirst) Touch(uid string) {
	at := slices.Index(q.others, uid)
	if at >= 0 && q.isStarting(uid) {
		q.others = slices.Delete(q.others, at, at+1)
		q.starting = append(q.starting, uid)
	}
}

func (q *startingFirst) Pop() string {
	line := &q.starting
	if len(*line) == 0 {
		line = &q.others
	}
	uid := (*line)[0]
	*line = (*line)[1:]
	return uid
}
