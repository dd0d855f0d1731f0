// Package treepath is the path language of --set and of overlays, and the edits that it names in a tree
// of maps, lists and scalars.
package treepath

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Step is one element of a path: a Key, an Index, a Match or a Pattern.
type Step interface{ fmt.Stringer }

type (
	// Key selects a map's entry.
	Key string
	// Index selects a list's item. -1, or any index past the end, is the place after the last.
	Index int
	// Match selects the first map in a list whose Key prints as Value.
	Match struct{ Key, Value string }
	// Pattern selects the first scalar in a list that this unanchored regular expression matches.
	Pattern string
)

// Path leads from the top of a tree to one node.
type Path []Step

// maxSteps keeps a path from building a tree that nothing could read back.
const maxSteps = 100

var (
	keyEscaper   = strings.NewReplacer(`\`, `\\`, ".", `\.`, "[", `\[`, "]", `\]`, "=", `\=`)
	valueEscaper = strings.NewReplacer(`\`, `\\`, "[", `\[`, "]", `\]`)
	escaped      = regexp.MustCompile(`\\([\\.\[\]=:,])`)
	indexForm    = regexp.MustCompile(`^-?\d+$`)
	matchForm    = regexp.MustCompile(`(?s)^([\w-]+):(.*)$`)
)

func (k Key) String() string     { return keyEscaper.Replace(string(k)) }
func (i Index) String() string   { return "[" + strconv.Itoa(int(i)) + "]" }
func (m Match) String() string   { return "[" + m.Key + ":" + valueEscaper.Replace(m.Value) + "]" }
func (p Pattern) String() string { return "[:" + string(p) + "]" }

// String writes the path as Parse reads it.
func (p Path) String() string {
	var b strings.Builder
	for i, step := range p {
		if _, isKey := step.(Key); isKey && i > 0 {
			b.WriteByte('.')
		}
		b.WriteString(step.String())
	}
	return b.String()
}

// Keys returns the path through these map keys.
func Keys(keys ...string) Path { return Path{}.Keys(keys...) }

// Keys returns a new path that goes on through these map keys.
func (p Path) Keys(keys ...string) Path {
	p = slices.Clip(p)
	for _, key := range keys {
		p = append(p, Key(key))
	}
	return p
}

// With returns a new path that goes on by one step.
func (p Path) With(step Step) Path { return append(slices.Clip(p), step) }

// Parse reads a path such as spec.containers.[name:app].args[0] or metadata.labels.example\.com/team.
func Parse(text string) (Path, error) {
	var path Path
	for rest := strings.TrimSpace(text); ; {
		var step Step
		var err error
		if strings.HasPrefix(rest, "[") {
			step, rest, err = parseSelector(rest)
		} else {
			step, rest, err = parseKey(rest)
		}
		if err != nil {
			return nil, err
		}
		path = append(path, step)
		if len(path) > maxSteps {
			return nil, fmt.Errorf("the path has more than %d elements", maxSteps)
		}
		switch {
		case rest == "":
			return path, nil
		case rest[0] == '.':
			rest = rest[1:]
		case rest[0] != '[':
			return nil, fmt.Errorf("expected . or [ before %q", rest)
		}
	}
}

func parseKey(text string) (Step, string, error) {
	end := 0
	for ; end < len(text) && !strings.ContainsRune(".[]", rune(text[end])); end++ {
		if text[end] == '\\' && end+1 < len(text) {
			end++
		}
	}
	key := strings.TrimSpace(text[:end])
	if key == "" {
		return nil, "", errors.New(`the path has an empty element; write it like a.b[0].c, with \. for a dot in a key`)
	}
	return Key(escaped.ReplaceAllString(key, "$1")), text[end:], nil
}

func parseSelector(text string) (Step, string, error) {
	end := closing(text)
	if end < 0 {
		return nil, "", fmt.Errorf("%q lacks its closing ]", text)
	}
	inner, rest := text[1:end], text[end+1:]
	if number := strings.TrimSpace(inner); indexForm.MatchString(number) {
		index, err := strconv.Atoi(number)
		if err != nil || index < -1 {
			return nil, "", fmt.Errorf("[%s] is not an index; count from 0, or append with [-1]", inner)
		}
		return Index(index), rest, nil
	}
	if m := matchForm.FindStringSubmatch(inner); m != nil {
		return Match{m[1], escaped.ReplaceAllString(strings.TrimSpace(m[2]), "$1")}, rest, nil
	}
	pattern := strings.TrimPrefix(inner, ":")
	if pattern == "" {
		return nil, "", errors.New("[] selects nothing; write an index like [0], a match like [name:app], or [-1] to append")
	}
	if _, err := regexp.Compile(pattern); err != nil {
		return nil, "", fmt.Errorf("[%s] is not a regular expression: %w", inner, err)
	}
	return Pattern(pattern), rest, nil
}

// closing returns the index of the ] that closes the [ at the start of text, or -1.
func closing(text string) int {
	depth := 0
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '\\':
			i++
		case '[':
			depth++
		case ']':
			depth--
			if depth == 0 {
				return i
			}
		}
	}
	return -1
}

// CutAssignment splits path=value at the first = that is neither escaped nor inside brackets.
func CutAssignment(text string) (path, value string, found bool) {
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '\\':
			i++
		case '[':
			i += max(closing(text[i:]), 0)
		case '=':
			return text[:i], text[i+1:], true
		}
	}
	return text, "", false
}
