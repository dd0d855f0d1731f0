package docs_test

import (
	"go/ast"
	"regexp"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
)

var (
	// qualifiedKey matches the key of an annotation, label or taint, with its domain, but not inside a path or a URL.
	qualifiedKey = regexp.MustCompile(`(?:^|[^\w./-])((mesh-capture|[a-z0-9.-]+\.(?:io|sh))/[A-Za-z](?:[\w.-]*\w)?)`)
	// apiVersion and goModule match what has the same form and is no key.
	apiVersion = regexp.MustCompile(`/v\d`)
	goModule   = regexp.MustCompile(`^istio\.io/api$`)
)

// annotationKeys is every key that the programs or the charts name. Those of Istio and of this project must be
// documented, and those of others, such as Helm's, may be.
func annotationKeys(t *testing.T, code productCode) inventory {
	t.Helper()
	actual := inventory{}
	for _, text := range append(code.texts(), textBelow(t, "deployments/charts")) {
		if !strings.Contains(text, "/") {
			continue
		}
		for _, match := range qualifiedKey.FindAllStringSubmatch(text, -1) {
			if key, domain := match[1], match[2]; !apiVersion.MatchString(key) && !goModule.MatchString(key) {
				actual[key] = thing{optional: domain != "mesh-capture" && !strings.HasSuffix(domain, "istio.io")}
			}
		}
	}
	return actual
}

// eventReasons is the reason of every warning, and each constant named reason... whose value has the form of an Event's.
func eventReasons(code productCode) inventory {
	actual, oneWord := inventory{}, regexp.MustCompile(`^[A-Z][A-Za-z]+$`)
	for _, reason := range mesh.Reasons {
		actual[reason] = thing{}
	}
	for name, value := range code.constants() {
		if strings.HasPrefix(strings.ToLower(name), "reason") && oneWord.MatchString(value) {
			actual[value] = thing{}
		}
	}
	return actual
}

// doctorChecks is every name under which doctor adds a check to a report.
func doctorChecks(code productCode) inventory {
	actual := inventory{}
	for pkg, node := range code.below("internal/agent/doctor").nodes() {
		call, ok := node.(*ast.CallExpr)
		if !ok || len(call.Args) == 0 || selected(call.Fun) != "Add" {
			continue
		}
		if name, ok := pkg.evaluate(call.Args[0]); ok {
			actual[name] = thing{}
		}
	}
	return actual
}

// variablesIn lets a page list any variable that these packages name. The source does not show which of those
// names are looked up, so none is demanded. The variables of flags are checked with the flags.
func variablesIn(code productCode, folder string) inventory {
	actual, variable := inventory{}, regexp.MustCompile(`^[A-Z][A-Z0-9_]+$`)
	for _, text := range code.below(folder).texts() {
		if variable.MatchString(text) {
			actual[text] = thing{optional: true}
		}
	}
	return actual
}

// iptablesVariables demands the variables of the capture settings that have no flag.
func iptablesVariables(code productCode) inventory {
	actual := variablesIn(code, "internal/iptablescmd")
	for _, d := range sidecar.Declarations {
		if d.Variable != "" {
			actual[d.Variable] = thing{}
		}
	}
	return actual
}

// proxySettings demands each variable and field of the proxy's container that carries a capture setting.
func proxySettings(code productCode) inventory {
	actual := variablesIn(code, "internal/mesh/sidecar")
	for _, d := range sidecar.Declarations {
		for _, name := range []string{d.ProxyVariable, d.ProxyField} {
			if name != "" {
				actual[name] = thing{}
			}
		}
	}
	return actual
}

// selected returns the Name of an expression like x.Name, or "".
func selected(expr ast.Expr) string {
	if selector, ok := expr.(*ast.SelectorExpr); ok {
		return selector.Sel.Name
	}
	return ""
}
