package testenv

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"testing"
)

// Constants returns the constants of a named type in one of the checkout's packages, in the order of
// their declaration. Reflection cannot list them, and a test that has to cover every one needs the list.
func Constants(t testing.TB, pkg, typeName string) []*ast.ValueSpec {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(RepoRoot(t), pkg, "*.go")) // finding none is reported below
	var found []*ast.ValueSpec
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		for _, decl := range file.Decls {
			if block, ok := decl.(*ast.GenDecl); ok && block.Tok == token.CONST {
				found = append(found, ofType(block, typeName)...)
			}
		}
	}
	if len(found) == 0 {
		t.Fatalf("%s has no constant of type %s", pkg, typeName)
	}
	return found
}

func ofType(block *ast.GenDecl, typeName string) (found []*ast.ValueSpec) {
	matches := false
	for _, spec := range block.Specs {
		constant := spec.(*ast.ValueSpec)
		if len(constant.Values) > 0 { // one with no value repeats the type of the one before it
			name, _ := constant.Type.(*ast.Ident)
			matches = name != nil && name.Name == typeName
		}
		if matches {
			found = append(found, constant)
		}
	}
	return found
}
