// Package progress shows what each component is waiting for: in lines that update in place on a
// terminal, and elsewhere as one plain line per change.
package progress

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/term"

	"github.com/mesh-capture/istio-cni/internal/operator/cluster"
)

// Display writes events. It is safe for concurrent use.
type Display struct {
	mu      sync.Mutex
	out     io.Writer
	width   int // zero unless out is a terminal
	working []cluster.Event
	drawn   int
	frame   int
}

// New returns a display on out. terminalType is the value of TERM.
func New(out io.Writer, terminalType string) *Display {
	d := &Display{out: out}
	if file, ok := out.(*os.File); ok && terminalType != "dumb" {
		d.width, _, _ = term.GetSize(int(file.Fd())) // stays zero for a pipe or a file
	}
	return d
}

// Show takes one event.
func (d *Display) Show(e cluster.Event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	at := slices.IndexFunc(d.working, func(w cluster.Event) bool { return w.Component == e.Component })
	repeated := at >= 0 && d.working[at] == e
	switch {
	case e.Phase == cluster.Working && at >= 0:
		d.working[at] = e
	case e.Phase == cluster.Working:
		d.working = append(d.working, e)
	case e.Phase != cluster.Notice && at >= 0:
		d.working = slices.Delete(d.working, at, at+1)
	}
	if d.width <= 0 {
		if !repeated {
			fmt.Fprintf(d.out, "%s: %s\n", e.Component, e.Text)
		}
		return
	}

	var screen strings.Builder
	if d.drawn > 0 {
		fmt.Fprintf(&screen, "\x1b[%dA\x1b[J", d.drawn)
	}
	if e.Phase != cluster.Working {
		fmt.Fprintf(&screen, "%s %s: %s\n", marks[e.Phase], e.Component, e.Text)
	}
	d.frame++
	for _, w := range d.working {
		// A line that wrapped would take more rows than the next redraw erases.
		line := []rune(fmt.Sprintf("%c %s: %s", spinner[d.frame%len(spinner)], w.Component, strings.ReplaceAll(w.Text, "\n", " ")))
		fmt.Fprintln(&screen, string(line[:min(len(line), d.width-1)]))
	}
	d.drawn = len(d.working)
	fmt.Fprint(d.out, screen.String())
}

const spinner = `-\|/`

var marks = map[cluster.Phase]string{cluster.Done: "✔", cluster.Failed: "✘", cluster.Notice: "!"}
