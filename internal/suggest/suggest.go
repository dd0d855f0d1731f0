// Package suggest finds the name that a typo was meant to be.
package suggest

import (
	"strings"

	"github.com/agnivade/levenshtein"
)

// Nearest returns the candidate closest to word, ignoring case, if it is close enough to be a typo.
func Nearest(word string, candidates []string) (string, bool) {
	return Within(word, candidates, max(2, len(word)/3))
}

// Within returns the candidate closest to word, ignoring case, if at most edits edits apart.
func Within(word string, candidates []string, edits int) (string, bool) {
	best, found := "", false
	word = strings.ToLower(word)
	for _, candidate := range candidates {
		if len(word) > len(candidate)+edits || len(candidate) > len(word)+edits {
			continue
		}
		d := levenshtein.ComputeDistance(word, strings.ToLower(candidate))
		if d < edits || d == edits && (!found || candidate < best) {
			best, found, edits = candidate, true, d
		}
	}
	return best, found
}
