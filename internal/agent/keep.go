package agent

import (
	"context"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
)

func newKeeper(a *agent, _ *handler, _ *metrics) part { return partFunc(a.keepInstalled) }

// keepInstalled runs the installer, and checks the socket each time that it has looked at the node's files.
func (a *agent) keepInstalled(ctx context.Context) error {
	return install.New(a.settings.install, a.log).Run(ctx, func(status install.Status) {
		if err := a.socket.ensureListening(); err != nil && status.Err == nil {
			status = install.Status{Err: err}
		}
		a.health.set(status)
	})
}
