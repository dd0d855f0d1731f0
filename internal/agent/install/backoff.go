package install

import (
	"bytes"
	"time"
)

const (
	// retryWindow is how long the plugin's block must stay in a file after we write it. If it is gone
	// sooner, the write counts as reverted.
	retryWindow = 3 * time.Second
	// revertLimit is how many reverts in a row start the back-off. It is more than a primary CNI causes
	// as it starts, or a person causes by editing.
	revertLimit = 10
	// The pause before the next write doubles with each further revert, from firstPause to longestPause.
	firstPause   = 500 * time.Millisecond
	longestPause = 30 * time.Second
)

// revertBackoff slows the installer down when another program keeps removing the plugin's block from
// the CNI configuration, as Cilium does by default. Neither side can win that fight, and every round
// of it makes the container runtime reload. A program that rewrites its file only now and then, or
// with new content, is never made to wait. The zero value is ready to use.
type revertBackoff struct {
	// reverts counts how many of our writes in a row were reverted.
	reverts   int
	lastWrite time.Time
	// missing is whether the block has been seen missing since lastWrite, so that each write is counted
	// once. If it has, revertedTo is what the file held then.
	missing    bool
	revertedTo []byte
}

// recordMissing notes that the block is missing from a file that holds content. It returns how long
// to wait before writing the block again, which is zero unless the installer is backing off.
func (b *revertBackoff) recordMissing(now time.Time, content []byte) time.Duration {
	switch {
	case !b.missing && now.Sub(b.lastWrite) < retryWindow:
		b.reverts++
	case !b.missing, !bytes.Equal(content, b.revertedTo):
		// Either our write lasted, or the file's owner has a new configuration and is not just undoing ours.
		b.reverts = 0
	}
	b.missing, b.revertedTo = true, content
	if !b.active() {
		return 0
	}
	pause := min(longestPause, firstPause<<min(b.reverts-revertLimit, 10))
	return max(0, b.lastWrite.Add(pause).Sub(now))
}

func (b *revertBackoff) recordWrite(now time.Time) { b.lastWrite, b.missing = now, false }

// recordPresent notes that the block is in place. It returns how much longer the block must stay
// there for the back-off to end, which is zero unless the installer is backing off.
func (b *revertBackoff) recordPresent(now time.Time) time.Duration {
	left := b.lastWrite.Add(retryWindow).Sub(now)
	if left <= 0 {
		b.reverts = 0
	}
	if !b.active() {
		return 0
	}
	return left
}

func (b *revertBackoff) active() bool { return b.reverts >= revertLimit }
