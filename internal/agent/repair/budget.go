package repair

import (
	"errors"
	"slices"
	"sync"
	"time"
)

const (
	deletionsPerWindow = 5
	deletionWindow     = 10 * time.Minute
)

var (
	errBudgetSpent = errors.New("the workload has had its deletions")
	// errBudgetReserved is brief: the deletions that are under way will either spend the budget or free it.
	errBudgetReserved = errors.New("the rest of the workload's deletions are under way")
)

// deletionBudget limits how many pods of one workload are deleted on this node. A replacement that is
// broken too gets deleted in its turn, which would otherwise never end. Several workers delete at once,
// so a deletion is reserved before its request is sent, and counts only if the request succeeds.
//
// The zero value is ready for use.
type deletionBudget struct {
	mu       sync.Mutex
	spent    []deletion
	reserved []string
}

type deletion struct {
	workload string
	at       time.Time
}

// spend calls deleteOne and returns its error, if the workload has a deletion left.
func (b *deletionBudget) spend(workload string, deleteOne func() error) error {
	if err := b.reserve(workload); err != nil {
		return err
	}
	err := deleteOne()

	b.mu.Lock()
	defer b.mu.Unlock()
	at := slices.Index(b.reserved, workload)
	b.reserved = slices.Delete(b.reserved, at, at+1)
	if err == nil {
		b.spent = append(b.spent, deletion{workload, time.Now()})
	}
	return err
}

func (b *deletionBudget) reserve(workload string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.spent = slices.DeleteFunc(b.spent, func(d deletion) bool { return time.Since(d.at) > deletionWindow })
	left := deletionsPerWindow
	for _, d := range b.spent {
		if d.workload == workload {
			left--
		}
	}
	if left <= 0 {
		return errBudgetSpent
	}
	for _, reserved := range b.reserved {
		if reserved == workload {
			left--
		}
	}
	if left <= 0 {
		return errBudgetReserved
	}
	b.reserved = append(b.reserved, workload)
	return nil
}
