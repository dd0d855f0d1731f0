// Package doctor checks everything between a node's runtime and a captured connection, and gives a
// remedy for each fault. It changes nothing on the node, and works while the agent does not.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/mesh-capture/istio-cni/internal/agent/install"
	"github.com/mesh-capture/istio-cni/internal/agent/kubeclient"
	"github.com/mesh-capture/istio-cni/internal/agent/podcache"
	"github.com/mesh-capture/istio-cni/internal/agent/procscan"
	"github.com/mesh-capture/istio-cni/internal/agent/repair"
	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
	"github.com/mesh-capture/istio-cni/internal/cni/podlookup"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/version"
)

const (
	// patience bounds each question to the agent, the API server or the plugin.
	patience = 5 * time.Second

	readLog      = "read this pod's log"
	restartAgent = "the agent should have mended this: read this pod's log, or delete the pod to restart it"
)

// Config is the agent's own.
type Config struct {
	Install    install.Config
	Repair     repair.Config
	Keys       podcache.Keys
	HealthPort int
}

// Examine runs every check, causes before effects.
func Examine(ctx context.Context, c Config) Report {
	r := Report{Node: c.Repair.Node, Version: version.String(), OK: true}
	client := kubeclient.New(c.Install.Credential)
	host := findHost(ctx, c, client)
	files, err := c.Install.ReadConfDir()

	r.add("config-directory", c.configDirectory(host, files, err))
	r.add("binary-directory", c.binaryDirectory(host, files))
	r.add("runtime-file", c.runtimeFile(files))
	r.add("entry", c.entry(files))
	r.add("binary", c.binary(ctx))
	r.add("credential", c.credential(ctx))
	r.add("agent", c.agent(ctx))
	trials := tryBackends(ctx)
	r.add("kernel-backends", kernelBackends(trials))
	r.add("host-backends", c.hostBackends(host))
	r.add("capture", c.capture(ctx, host, trials))
	r.add("pods", c.pods(ctx, client)...)
	return r
}

func (c Config) credential(ctx context.Context) Check {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	// Only a caller who may read pods is told that one does not exist.
	_, err := podlookup.Get(ctx, c.Install.KubeconfigPath(), agentapi.PodRef{Namespace: "default", Name: "istio-cni-doctor"})
	refusal := &podlookup.Refusal{}
	errors.As(err, &refusal)
	switch {
	case err == nil, refusal.Code == http.StatusNotFound:
		return pass("the plugin's token can read pods")
	case refusal.Code == http.StatusUnauthorized:
		return fail("the API server rejects the plugin's token: it has expired, or its pod or service account is gone",
			"make sure that ServiceAccount istio-cni exists (helm upgrade restores it), then delete this pod for a new token")
	case refusal.Code == http.StatusForbidden:
		return fail("the plugin's token may not read pods", "restore ClusterRole istio-cni and its binding with helm upgrade")
	}
	return advised(Fail, err.Error())
}

func (c Config) agent(ctx context.Context) Check {
	socket := agentapi.NewClient(c.Install.Entry.RunDir)
	defer socket.Close()
	// A live agent refuses this at once.
	_, err := socket.Pod(agentapi.PodRef{})
	if _, silent := errors.AsType[net.Error](err); silent || errors.Is(err, io.EOF) {
		return fail(err.Error(), "delete this pod to restart the agent")
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("http://127.0.0.1:%d/readyz", c.HealthPort), nil)
	if err != nil {
		return fail(err.Error(), readLog)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return fail("the agent's /readyz does not answer: "+err.Error(), "delete this pod to restart the agent")
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(response.Body) // part of a reason is better than none
		return advised(Fail, "the agent is not ready: "+strings.TrimSpace(string(reason)))
	}
	return pass("the agent is ready and answers on its socket")
}

func (c Config) pods(ctx context.Context, client *kubeclient.Client) []Check {
	ctx, cancel := context.WithTimeout(ctx, 2*patience)
	defer cancel()
	pods, err := podcache.List(ctx, client, podcache.Options{Node: c.Repair.Node, Keys: c.Keys})
	if err != nil {
		return []Check{fail("the node's pods cannot be listed: "+err.Error(), "restore the agent's service account and RBAC with helm upgrade, or check the API server")}
	}
	index, blind := procscan.Scan(c.Repair.ProcDir)
	var checks []Check
	for _, pod := range pods {
		name, found := pod.Ref().String(), c.Repair.Examine(pod, index)
		switch {
		case found.State == "":
			continue
		case found.Err != nil:
			checks = append(checks, fail(fmt.Sprintf("the rules of %s cannot be read: %v", name, found.Err), "give the agent NET_ADMIN, NET_RAW and SYS_ADMIN, as repair.repairPods=true does"))
		case found.Obstacle != "":
			checks = append(checks, advised(Fail, name+" is not captured: "+found.Obstacle))
		case found.State == repair.Uncaptured:
			checks = append(checks, fail(name+" is not captured: it has no rules", "recreate the pod, or set repair.runningPods=true"))
		case blind != nil:
			checks = append(checks, skip(name+": "+blind.Error()))
		case found.State == repair.Captured:
			checks = append(checks, pass("%s is captured", name))
		default:
			checks = append(checks, warn(name+" has no sandbox yet", "if it stays so, kubectl describe pod says why"))
		}
		for _, w := range sidecar.Warnings(pod.Pod, pod.Addrs) {
			checks = append(checks, advised(Warn, name+": "+w.Message))
		}
	}
	if len(checks) == 0 {
		return []Check{pass("none of the node's %d pods is for the plugin to capture", len(pods))}
	}
	return checks
}
