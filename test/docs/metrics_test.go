package docs_test

import (
	"go/ast"
	"go/types"
	"strings"
	"testing"

	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics"

	_ "github.com/mesh-capture/istio-cni/internal/operator/controller" // registers its metrics
)

// productMetrics is every metric that the project declares, with its type and the names of its labels.
//
// The agent registers most of its metrics only once it runs, as root and with an API server, and a registry shows
// no metric that has no series yet. So the declarations are read from the source. The controller builds some
// names at run time, and those are taken from its registry.
func productMetrics(t *testing.T, code productCode) inventory {
	t.Helper()
	actual := inventory{}
	add := func(name, kind string, labels []string) {
		actual[name] = thing{columns: map[string][]string{"Type": {strings.ToLower(kind)}, "Labels": labels}}
	}
	families, err := ctrlmetrics.Registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, family := range families {
		if strings.HasPrefix(family.GetName(), "istio_") {
			var labels []string
			for _, label := range family.GetMetric()[0].GetLabel() {
				labels = append(labels, label.GetName())
			}
			add(family.GetName(), family.GetType().String(), labels)
		}
	}
	for pkg, node := range code.nodes() {
		call, ok := node.(*ast.CallExpr)
		if !ok || len(call.Args) == 0 {
			continue
		}
		options, ok := call.Args[0].(*ast.CompositeLit)
		if !ok || selected(options.Type) == "" {
			continue
		}
		typeName, isMetric := strings.CutPrefix(types.ExprString(options.Type), "prometheus.")
		kind, isOptions := strings.CutSuffix(typeName, "Opts")
		if !isMetric || !isOptions {
			continue
		}
		switch name, labels := declaredMetric(pkg, options, call.Args[1:]); {
		case name != "":
			add(name, kind, labels)
		case pkg.types.Path() != "internal/operator/controller":
			t.Errorf("%v: the metric's name is not one constant, so it cannot be compared with the manual", pkg.fset.Position(call.Pos()))
		}
	}
	return actual
}

// declaredMetric reads the arguments of a call like NewGaugeVec(GaugeOpts{Name: ...}, []string{...}).
func declaredMetric(pkg *sourcePackage, options *ast.CompositeLit, rest []ast.Expr) (name string, labels []string) {
	for _, element := range options.Elts {
		field, ok := element.(*ast.KeyValueExpr)
		if !ok {
			return "", nil
		}
		switch types.ExprString(field.Key) {
		case "Name":
			name, _ = pkg.evaluate(field.Value)
		case "Namespace", "Subsystem":
			return "", nil
		case "ConstLabels":
			labels = append(labels, labelNames(pkg, field.Value)...)
		}
	}
	for _, argument := range rest {
		labels = append(labels, labelNames(pkg, argument)...)
	}
	return name, labels
}

// labelNames returns the items of a literal list, or the keys of a literal map.
func labelNames(pkg *sourcePackage, expr ast.Expr) (names []string) {
	literal, ok := expr.(*ast.CompositeLit)
	if !ok {
		return nil
	}
	for _, element := range literal.Elts {
		if pair, ok := element.(*ast.KeyValueExpr); ok {
			element = pair.Key
		}
		name, _ := pkg.evaluate(element) // an empty name matches no page
		names = append(names, name)
	}
	return names
}
