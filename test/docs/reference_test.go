// Package docs_test holds the manual to the code.
//
// The pages in docs/reference are compared in both directions: each thing that the code has needs one row, and
// each row needs a thing. A table is recognised by the title of its first column, such as "Flag" or "Metric", and
// a row documents what its first cell has in code spans. What the code has is asked of the code, and listed
// nowhere here. No test can judge the prose of a row.
package docs_test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// subject is one kind of thing that one page lists.
type subject struct {
	page, kind string
	actual     inventory
	// names returns what a row documents, in the form of the inventory's keys.
	names func(tableRow) []string
}

// inventory is what the code has, by name.
type inventory map[string]thing

type thing struct {
	// optional marks a thing that may have a row and need not, such as another project's label.
	optional bool
	// columns has the code spans that the row must have in these columns, and no others.
	columns map[string][]string
	// checkDefault judges the code span that starts the column "Default", which is "" if there is none.
	checkDefault func(documented string) error
}

func referenceSubjects(t *testing.T) []subject {
	t.Helper()
	code := parseProduct(t)
	subjects := []subject{
		{page: "values.md", kind: "Value", actual: cniChartValues(t)},
		{page: "istio-operator.md", kind: "Value", actual: operatorChartValues(t)},
		{page: "annotations.md", kind: "Key", actual: annotationKeys(t, code)},
		{page: "annotations.md", kind: "Setting", actual: proxySettings(code)},
		{page: "events.md", kind: "Reason", actual: eventReasons(code)},
		{page: "metrics.md", kind: "Metric", actual: productMetrics(t, code)},
		{page: "plugin.md", kind: "Field", actual: blockFields()},
		{page: "install-cni.md", kind: "Check", actual: doctorChecks(code)},
		{page: "install-cni.md", kind: "Variable", actual: variablesIn(code, "internal/agent")},
		{page: "istio-iptables.md", kind: "Variable", actual: iptablesVariables(code)},
		{page: "istio-operator.md", kind: "Variable", actual: variablesIn(code, "internal/operator")},
	}
	for i := range subjects {
		subjects[i].names = tableRow.names
	}
	for _, p := range commandLines(t) {
		subjects = append(subjects, p.commands(), p.flags())
	}
	return subjects
}

func TestTheReferenceHasWhatTheCodeHasAndNothingElse(t *testing.T) {
	subjects := referenceSubjects(t)
	t.Run("no such table stands on another page", func(t *testing.T) { checkNoTableEscapes(t, subjects) })
	for _, s := range subjects {
		t.Run(s.kind+" in "+s.page, func(t *testing.T) {
			rows := s.rowsOnItsPage(t)
			for _, complaint := range s.compare(rows) {
				t.Errorf("docs/reference/%s: %s", s.page, complaint)
			}
			if !t.Failed() {
				s.checkMistakesAreNoticed(t, rows)
			}
		})
	}
}

// checkNoTableEscapes fails for a table of flags, metrics and so on that stands where nothing compares it.
func checkNoTableEscapes(t *testing.T, subjects []subject) {
	t.Helper()
	for _, file := range filesBelow(t, os.DirFS(testenv.RepoRoot(t)), "docs/reference") {
		for _, row := range parseMarkdown(repoFile(t, file)).rows {
			listed := slices.ContainsFunc(subjects, func(s subject) bool { return s.kind == row.kind })
			compared := slices.ContainsFunc(subjects, func(s subject) bool { return s.kind == row.kind && "docs/reference/"+s.page == file })
			if listed && !compared {
				t.Errorf("%s: %v is in a table of the kind %q, which belongs on another page", file, row.names(), row.kind)
			}
		}
	}
}

// checkMistakesAreNoticed spoils each of a correct page's rows in turn, since the comparison is worth only what it notices.
func (s subject) checkMistakesAreNoticed(t *testing.T, rows []tableRow) {
	t.Helper()
	t.Run("a removed row fails", func(t *testing.T) {
		for i, row := range rows {
			needed := slices.ContainsFunc(s.names(row), func(name string) bool { return !s.actual[name].optional })
			if needed && len(s.missing(slices.Delete(slices.Clone(rows), i, i+1))) == 0 {
				t.Errorf("the row of %v can go unnoticed", row.names())
			}
		}
	})
	t.Run("an invented row fails", func(t *testing.T) {
		for _, row := range rows {
			s.mustComplain(t, "does not exist", withCell(row, s.kind, "--invented"))
		}
	})
	t.Run("a repeated row fails", func(t *testing.T) { s.mustComplain(t, "more than one row", rows[0], rows[0]) })
	t.Run("a wrong default, variable, type or label fails", func(t *testing.T) {
		for _, row := range rows {
			actual := s.actual[s.names(row)[0]]
			if actual.checkDefault != nil {
				s.mustComplain(t, "invented", withCell(row, "Default", "invented"))
			}
			for column := range actual.columns {
				s.mustComplain(t, "invented", withCell(row, column, "invented"))
			}
		}
	})
}

func (s subject) rowsOnItsPage(t *testing.T) []tableRow {
	t.Helper()
	rows := parseMarkdown(repoFile(t, "docs/reference/"+s.page)).rows
	rows = slices.DeleteFunc(rows, func(row tableRow) bool { return row.kind != s.kind })
	if len(rows) == 0 {
		t.Fatalf("docs/reference/%s has no table whose first column is %q", s.page, s.kind)
	}
	return rows
}

func (s subject) compare(rows []tableRow) []string { return append(s.wrong(rows), s.missing(rows)...) }

// missing names what the code has and the rows lack.
func (s subject) missing(rows []tableRow) (complaints []string) {
	left := maps.Clone(s.actual)
	for _, row := range rows {
		for _, name := range s.names(row) {
			delete(left, name)
		}
	}
	for name, actual := range left {
		if !actual.optional {
			complaints = append(complaints, fmt.Sprintf("%s has no row; add one to a table whose first column is %q", name, s.kind))
		}
	}
	slices.Sort(complaints)
	return complaints
}

// wrong names what the rows say and the code does not.
func (s subject) wrong(rows []tableRow) (complaints []string) {
	complain := func(format string, args ...any) { complaints = append(complaints, fmt.Sprintf(format, args...)) }
	seen := map[string]bool{}
	for _, row := range rows {
		names := s.names(row)
		if len(names) == 0 {
			complain("the row %q names nothing; put the name in backquotes", row.cells[row.kind].text)
		}
		for _, name := range names {
			actual, exists := s.actual[name]
			switch {
			case !exists:
				complain("%s does not exist; remove its row or correct the name", name)
			case seen[name]:
				complain("%s has more than one row", name)
			}
			seen[name] = true
			for column, want := range actual.columns {
				if got := row.cells[column].code; !slices.Equal(got, want) {
					complain("%s has %q under %s, but the code has %q", name, got, column, want)
				}
			}
			if actual.checkDefault != nil {
				if err := actual.checkDefault(row.cells["Default"].lead); err != nil {
					complain("%s: %v", name, err)
				}
			}
		}
	}
	return complaints
}

func (s subject) mustComplain(t *testing.T, about string, rows ...tableRow) {
	t.Helper()
	if complaints := s.wrong(rows); !strings.Contains(strings.Join(complaints, "\n"), about) {
		t.Errorf("for %v, no complaint says %q: %q", rows[0].cells, about, complaints)
	}
}

func withCell(row tableRow, column, code string) tableRow {
	row.cells = maps.Clone(row.cells)
	row.cells[column] = inline{text: code, code: []string{code}, lead: code}
	return row
}

func wrongDefault(documented, actual string) error {
	return fmt.Errorf("its default is given as %q, but is %q; start the cell with that in backquotes", documented, actual)
}
