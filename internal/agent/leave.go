package agent

import (
	"github.com/mesh-capture/istio-cni/internal/agent/install"
)

// leave puts the node in order for whatever follows this agent. The caller still holds the node's lock.
func (a *agent) leave() {
	logChange := func(what string) { a.log.Info(what) }
	switch outlook := a.daemonSet.Outlook(); {
	case outlook.UninstallReason != "":
		a.log.Info("uninstalling, because " + outlook.UninstallReason)
		a.taint.release()
		if err := install.Uninstall(a.settings.install, false, logChange); err != nil {
			a.log.Error("uninstalling failed; run install-cni uninstall on this node", "error", err)
		}
	case outlook.Successor != install.SuccessorCurrent:
		a.log.Info("handing over to "+successorNames[outlook.Successor], "image", outlook.Image)
		if err := install.HandOver(a.settings.install, outlook.Successor, logChange); err != nil {
			a.log.Error("handing over failed; run this release's install-cni uninstall on this node, then restart its agent", "error", err)
		}
	default:
		a.log.Info("stopping; the plugin stays installed for the next agent")
	}
}

var successorNames = map[install.Successor]string{
	install.SuccessorInline: "an agent that may not know drop-ins",
	install.SuccessorIstio:  "Istio's agent",
}
