package docs_test

import (
	"go/ast"
	"go/constant"
	"go/parser"
	"go/token"
	"go/types"
	"iter"
	"os"
	"path"
	"strconv"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// productCode is the source of the programs, without tests or test kits, by folder. It is for the names that
// no package exports a list of.
type productCode map[string]*sourcePackage

type sourcePackage struct {
	fset  *token.FileSet
	files []*ast.File
	types *types.Package
}

func parseProduct(t *testing.T) productCode {
	t.Helper()
	code, fset := productCode{}, token.NewFileSet()
	for _, name := range filesBelow(t, os.DirFS(testenv.RepoRoot(t)), "cmd", "internal", "pkg") {
		if path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") || strings.Contains(name, "/testdata/") || strings.HasPrefix(name, "internal/testutil/") {
			continue
		}
		file, err := parser.ParseFile(fset, name, repoFile(t, name), parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		folder := path.Dir(name)
		if code[folder] == nil {
			code[folder] = &sourcePackage{fset: fset}
		}
		code[folder].files = append(code[folder].files, file)
	}
	// Loading the imports would take a minute, and only a package's own constants are wanted. The checker works
	// those out in spite of the errors that the missing imports cause.
	config := types.Config{IgnoreFuncBodies: true, Error: func(error) {}}
	for folder, pkg := range code {
		pkg.types, _ = config.Check(folder, fset, pkg.files, nil)
	}
	return code
}

// below returns the packages in a folder and in those inside it.
func (c productCode) below(top string) productCode {
	inside := productCode{}
	for folder, pkg := range c {
		if folder == top || strings.HasPrefix(folder, top+"/") {
			inside[folder] = pkg
		}
	}
	return inside
}

// nodes yields each node of every declaration but the imports.
func (c productCode) nodes() iter.Seq2[*sourcePackage, ast.Node] {
	return func(yield func(*sourcePackage, ast.Node) bool) {
		for _, pkg := range c {
			for _, file := range pkg.files {
				for _, declaration := range file.Decls {
					if general, ok := declaration.(*ast.GenDecl); ok && general.Tok == token.IMPORT {
						continue
					}
					for node := range ast.Preorder(declaration) {
						if !yield(pkg, node) {
							return
						}
					}
				}
			}
		}
	}
}

// constants yields the name and value of each string constant at the top of a package, however it is put together.
func (c productCode) constants() iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for _, pkg := range c {
			for _, name := range pkg.types.Scope().Names() {
				object, ok := pkg.types.Scope().Lookup(name).(*types.Const)
				if ok && object.Val().Kind() == constant.String && !yield(name, constant.StringVal(object.Val())) {
					return
				}
			}
		}
	}
}

// texts returns every string literal and the value of every string constant.
func (c productCode) texts() (all []string) {
	for _, value := range c.constants() {
		all = append(all, value)
	}
	for _, node := range c.nodes() {
		if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
			value, _ := strconv.Unquote(literal.Value) // the parser has checked it
			all = append(all, value)
		}
	}
	return all
}

// evaluate returns the value of an expression that is a constant string.
func (p *sourcePackage) evaluate(expr ast.Expr) (value string, isConstant bool) {
	info := &types.Info{Types: map[ast.Expr]types.TypeAndValue{}}
	if types.CheckExpr(p.fset, p.types, token.NoPos, expr, info) != nil {
		return "", false
	}
	if result := info.Types[expr].Value; result != nil && result.Kind() == constant.String {
		return constant.StringVal(result), true
	}
	return "", false
}

// textBelow joins the files in a folder of the repository.
func textBelow(t *testing.T, folder string) string {
	t.Helper()
	var all strings.Builder
	for _, file := range filesBelow(t, os.DirFS(testenv.RepoRoot(t)), folder) {
		all.Write(repoFile(t, file))
		all.WriteByte('\n')
	}
	return all.String()
}
