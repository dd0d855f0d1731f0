package docs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	gfm "github.com/yuin/goldmark/extension/ast"
	"github.com/yuin/goldmark/text"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// markdown is what the tests need of one page, as GitHub would render it.
type markdown struct {
	anchors []string
	links   []string
	rows    []tableRow
	// fenced holds the fenced code blocks by their language.
	fenced map[string][]string
}

// tableRow is one row of a table, with where that table stands.
type tableRow struct {
	// kind is the title of the first column, which says what the table lists.
	kind  string
	cells map[string]inline
	// headings are those that enclose the table, outermost first.
	headings []inline
	// caption is the paragraph just above the table, if there is one.
	caption inline
}

// inline is the content of a cell, a heading or a paragraph.
type inline struct {
	text string
	// code holds its code spans, and lead the one that it starts with, if it does.
	code []string
	lead string
}

// names are the things that the row documents: the code spans of its first cell.
func (r tableRow) names() []string { return r.cells[r.kind].code }

func repoFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(testenv.RepoRoot(t), path))
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func parseMarkdown(source []byte) markdown {
	page := markdown{fenced: map[string][]string{}}
	var enclosing [6]inline
	document := goldmark.New(goldmark.WithExtensions(extension.Table)).Parser().Parse(text.NewReader(source))
	descend(document, func(node ast.Node) {
		switch node := node.(type) {
		case *ast.Heading:
			clear(enclosing[node.Level:])
			enclosing[node.Level-1] = inlineOf(node, source)
			page.addAnchor(enclosing[node.Level-1].text)
		case *ast.Link:
			page.links = append(page.links, string(node.Destination))
		case *ast.Image:
			page.links = append(page.links, string(node.Destination))
		case *ast.FencedCodeBlock:
			language := string(node.Language(source))
			page.fenced[language] = append(page.fenced[language], string(node.Lines().Value(source)))
		case *gfm.Table:
			page.addTable(node, slices.Clone(enclosing[:]), source)
		}
	})
	return page
}

// addAnchor follows GitHub: lower case, a dash for each space, no punctuation, and a number for a repeat.
func (m *markdown) addAnchor(heading string) {
	base := strings.Map(func(r rune) rune {
		switch {
		case r == ' ':
			return '-'
		case r == '-' || r == '_' || unicode.IsLetter(r) || unicode.IsDigit(r):
			return unicode.ToLower(r)
		}
		return -1
	}, heading)
	anchor := base
	for n := 1; slices.Contains(m.anchors, anchor); n++ {
		anchor = fmt.Sprintf("%s-%d", base, n)
	}
	m.anchors = append(m.anchors, anchor)
}

func (m *markdown) addTable(table *gfm.Table, headings []inline, source []byte) {
	var caption inline
	if above, ok := table.PreviousSibling().(*ast.Paragraph); ok {
		caption = inlineOf(above, source)
	}
	header := table.FirstChild()
	for line := header.NextSibling(); line != nil; line = line.NextSibling() {
		row := tableRow{kind: inlineOf(header.FirstChild(), source).text, cells: map[string]inline{}, headings: headings, caption: caption}
		for title, cell := header.FirstChild(), line.FirstChild(); title != nil && cell != nil; title, cell = title.NextSibling(), cell.NextSibling() {
			row.cells[inlineOf(title, source).text] = inlineOf(cell, source)
		}
		m.rows = append(m.rows, row)
	}
}

func inlineOf(parent ast.Node, source []byte) inline {
	content := inline{text: plainText(parent, source)}
	descend(parent, func(node ast.Node) {
		if node.Kind() == ast.KindCodeSpan {
			content.code = append(content.code, plainText(node, source))
		}
	})
	if first := parent.FirstChild(); first != nil && first.Kind() == ast.KindCodeSpan {
		content.lead = content.code[0]
	}
	return content
}

func plainText(parent ast.Node, source []byte) string {
	var all strings.Builder
	descend(parent, func(node ast.Node) {
		if piece, ok := node.(*ast.Text); ok {
			all.Write(piece.Value(source))
			if piece.SoftLineBreak() {
				all.WriteByte('\n')
			}
		}
	})
	return strings.ReplaceAll(all.String(), "\n", " ")
}

func descend(parent ast.Node, visit func(ast.Node)) {
	for node := parent.FirstChild(); node != nil; node = node.NextSibling() {
		visit(node)
		descend(node, visit)
	}
}
