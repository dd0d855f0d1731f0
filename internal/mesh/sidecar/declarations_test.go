package sidecar

import (
	"go/ast"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

func TestEverySettingIsDeclaredOnce(t *testing.T) {
	var defined, declared []capture.Setting
	for _, constant := range testenv.Constants(t, "pkg/capture", "Setting") {
		defined = append(defined, capture.Setting(strings.Trim(constant.Values[0].(*ast.BasicLit).Value, `"`)))
	}
	for _, d := range Declarations {
		declared = append(declared, d.Setting)
	}
	slices.Sort(defined)
	slices.Sort(declared)
	if !slices.Equal(defined, declared) {
		t.Errorf("package capture has\n%v\nand Declarations has\n%v", defined, declared)
	}
}

func TestDeclarationsAreComplete(t *testing.T) {
	for _, d := range Declarations {
		t.Run(string(d.Setting), func(t *testing.T) {
			if (d.Flag == "") == (d.Variable == "") || (d.Flag == "") != (d.Usage == "") {
				t.Error("istio-iptables needs either a Flag with its Usage, or a Variable")
			}
			if podSetsIt := len(d.Annotations) > 0 || d.ProxyVariable != "" || d.ProxyField != ""; podSetsIt && (d.Summary == nil || d.Topic == "") {
				t.Error("a pod can set it, so explain needs a Topic and a Summary")
			}
			if d.HelmValue != "" && len(d.Annotations) == 0 || d.ProxyVariable != "" && d.On == "" {
				t.Error("a HelmValue needs an annotation, and a ProxyVariable needs On")
			}
			config := capture.DefaultConfig()
			if err := config.Set(d.Setting, d.Default); d.Default != "" && (err != nil || !reflect.DeepEqual(config, capture.DefaultConfig())) {
				t.Errorf("its Default %q is not capture.DefaultConfig's (%v)", d.Default, err)
			}
			if err := config.Set(d.Setting, d.On); d.On != "" && (err != nil || reflect.DeepEqual(config, capture.DefaultConfig())) {
				t.Errorf("its On value %q changes nothing (%v)", d.On, err)
			}
		})
	}
}
