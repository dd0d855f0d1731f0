package install

import (
	"bytes"
	"time"
)

const (
	// survival is how long the entry must last to count as accepted.
	survival = 3 * time.Second
	// contestLosses in a row are more than any start-up or person causes.
	contestLosses = 10
	firstPause    = 500 * time.Millisecond
	longestPause  = 30 * time.Second
)

// contest notices another program that keeps undoing our write, and slows us down: every round makes
// the runtime reload, and neither side can win.
type contest struct {
	losses  int
	written time.Time
	// lost is whether the last write has been counted as a loss, and rival is the text that it lost to.
	lost  bool
	rival []byte
}

// pause is called when the entry is missing from text. It returns how long to leave it so.
func (c *contest) pause(now time.Time, text []byte) time.Duration {
	switch {
	case !c.lost && now.Sub(c.written) < survival:
		c.losses++
	case !c.lost, !bytes.Equal(text, c.rival):
		// Either our write lasted, or the owner has something new to say and is not just answering us.
		c.losses = 0
	}
	c.lost, c.rival = true, text
	if !c.on() {
		return 0
	}
	pause := min(longestPause, firstPause<<min(c.losses-contestLosses, 10))
	return max(0, c.written.Add(pause).Sub(now))
}

func (c *contest) wrote(now time.Time) { c.written, c.lost = now, false }

// probation is called when the entry is present. It returns how much longer it must last to end a contest.
func (c *contest) probation(now time.Time) time.Duration {
	left := c.written.Add(survival).Sub(now)
	if left <= 0 {
		c.losses = 0
	}
	if !c.on() {
		return 0
	}
	return left
}

func (c *contest) on() bool { return c.losses >= contestLosses }
