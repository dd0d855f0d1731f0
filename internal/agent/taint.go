package agent

import (
	"context"

	"github.com/spf13/pflag"

	"github.com/mesh-capture/istio-cni/internal/agent/kube"
)

type taintSettings struct{}

func (*taintSettings) addFlags(*pflag.FlagSet) {}

func (*taintSettings) check() error { return nil }

type startupTaint struct{}

func newStartupTaint(*agent, *kube.Client) *startupTaint { return &startupTaint{} }

func (*startupTaint) Run(context.Context) error { return nil }

func (*startupTaint) release() {}
