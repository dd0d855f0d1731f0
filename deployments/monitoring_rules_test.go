package deployments

import (
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// history is what Prometheus scraped: for each series, a sample a minute in promtool's notation. "1x9" is ten
// samples of 1, "_x9" is nine minutes with none, and "stale" is what Prometheus writes when a target goes.
type history map[string]string

// lastMinute is where every history ends.
const lastMinute = 180

// healthyAgent is a pod that is ready on a node from one minute until another. With no version it has no build-info metric.
func healthyAgent(node, pod, version string, from, until int) history {
	samples := fmt.Sprintf("1x%d stale", until-from)
	if from > 0 {
		samples = fmt.Sprintf("_x%d %s", from, samples)
	}
	target := fmt.Sprintf("node=%q,pod=%q", node, pod)
	h := history{`up{k8s_app="istio-cni-node",` + target + "}": samples, "istio_cni_install_ready{" + target + "}": samples}
	if version != "" {
		h[fmt.Sprintf("istio_cni_build_info{%s,version=%q}", target, version)] = samples
	}
	return h
}

// upgraded is a node whose agent stops at some minute, and is replaced by one of version 2 two minutes later.
func upgraded(node, from string, at int) history {
	return merged(healthyAgent(node, node+"-old", from, 0, at), healthyAgent(node, node+"-new", "2", at+3, lastMinute))
}

// rollout upgrades eight nodes, one after the other, so that it takes over two hours.
func rollout(from string) history {
	h := history{desiredAgents: "8x180"}
	for i := range 8 {
		maps.Copy(h, upgraded(fmt.Sprint("n", i), from, 10+20*i))
	}
	return h
}

func merged(histories ...history) history {
	all := history{}
	for _, h := range histories {
		maps.Copy(all, h)
	}
	return all
}

const desiredAgents = `kube_daemonset_status_desired_number_scheduled{daemonset="istio-cni-node"}`

// firing is an alert, less its prefix, with the first and last minute at which it fires.
type firing struct {
	alert, node string
	first, last int
}

type scenario struct {
	name    string
	history history
	// want holds every alert that ever fires.
	want []firing
}

func scenarios() []scenario {
	const (
		up         = `up{k8s_app="istio-cni-node",node="b",pod="b"}`
		ready      = `istio_cni_install_ready{node="a",pod="a"}`
		uncaptured = `istio_cni_mesh_pods{node="a",pod="a",state="uncaptured"}`
		refused    = `istio_cni_plugin_adds_total{node="a",pod="a",result="failed",step="agent"}`
		ztunnels   = `ztunnel_connected{node="a",pod="a"}`
		enrolled   = `istio_cni_ambient_pods{node="a",pod="a",state="enrolled"}`
	)
	// withA adds a healthy node a, whose series the others replace.
	withA := func(others ...history) history {
		return merged(healthyAgent("a", "a", "1", 0, lastMinute), merged(others...))
	}
	return []scenario{
		{"a healthy node", withA(history{
			uncaptured: "0x180", refused: "0x180", ztunnels: "1x180", enrolled: "3x180", desiredAgents: "1x180",
			`istio_cni_mesh_pods{node="a",pod="a",state="unknown"}`:                        "2x180",
			`istio_cni_plugin_adds_total{node="a",pod="a",result="captured",step="agent"}`: "0+5x180",
			`up{k8s_app="kube-dns",node="c"}`:                                              "0x180",
		}), nil},

		{"a pod stays uncaptured", withA(history{uncaptured: "0x9 2x19 0x150"}), []firing{{"PodsUncaptured", "a", 15, 29}}},
		{"a pod is soon repaired", withA(history{uncaptured: "0x9 1x2 0x150"}), nil},
		{"an agent that is scraped twice alerts once", withA(history{
			uncaptured: "1x180", `istio_cni_mesh_pods{job="other",node="a",pod="a",state="uncaptured"}`: "1x180",
		}), []firing{{"PodsUncaptured", "a", 5, 180}}},

		{"the plugin is not installed", withA(history{ready: "1x9 0x19 1x150"}), []firing{{"AgentNotReady", "a", 15, 29}}},
		{"ambient mode is not ready", withA(history{`istio_cni_ambient_ready{node="a",pod="a"}`: "0x180"}), []firing{{"AgentNotReady", "a", 5, 180}}},
		{"a new node waits for its primary CNI", withA(history{ready: "0x3 1x176"}), nil},
		{"a second agent stands by", withA(healthyAgent("a", "next", "1", 0, lastMinute), history{
			`istio_cni_install_ready{node="a",pod="next"}`: "0x180",
			`istio_cni_ambient_ready{node="a",pod="next"}`: "0x180", `istio_cni_ambient_ready{node="a",pod="a"}`: "1x180",
			`ztunnel_connected{node="a",pod="next"}`: "0x180", ztunnels: "1x180", enrolled: "3x180",
		}), nil},

		{"an agent stops answering", withA(history{up: "1x9 0x29 1x140"}), []firing{{"AgentDown", "b", 23, 41}}},
		{"an agent in a crash loop answers now and then", withA(history{up: strings.Repeat("0x4 1 ", 31)}), []firing{{"AgentDown", "b", 10, 180}}},
		{"an agent restarts", withA(history{up: "1x9 0x2 1x167"}), nil},
		{"a node dies and is removed", withA(history{up: "1x9 0x10 stale", desiredAgents: "2x20 1x159"}), nil},

		{"a node loses its agent's pod", withA(history{up: "1x9 stale", desiredAgents: "2x180"}), []firing{{"AgentsMissing", "", 25, 180}}},
		{"nodes keep joining", withA(
			healthyAgent("b", "b", "1", 8, lastMinute), healthyAgent("c", "c", "1", 14, lastMinute), healthyAgent("d", "d", "1", 20, lastMinute),
			history{desiredAgents: "1 2x6 3x5 4x166"},
		), nil},
		{"every agent goes", healthyAgent("a", "a", "1", 0, 9), []firing{{"AgentsAbsent", "", 20, 180}}},

		{"a pod is refused again and again", withA(history{refused: "0x9 4+4x29 120x140"}), []firing{{"PodsRefused", "a", 20, 43}}},
		{"a pod is refused until ztunnel has restarted", withA(history{refused: "0x9 1 4 5x168"}), nil},
		{"a restart resets the count", withA(history{refused: "7x9 0x170"}), nil},

		{"ambient pods have no ztunnel", withA(history{ztunnels: "1x9 0x19 1x150", enrolled: "3x180"}), []firing{{"ZtunnelMissing", "a", 15, 29}}},
		{"ztunnel restarts", withA(history{ztunnels: "1x9 0x1 2 1x167", enrolled: "3x180"}), nil},
		{"a node needs no ztunnel", withA(history{ztunnels: "0x180", enrolled: "0x180"}), nil},

		{"a long rollout", rollout("1"), nil},
		{"a long rollout from agents without the build-info metric", rollout(""), nil},
		{"every agent lacks the build-info metric", merged(healthyAgent("a", "a", "", 0, lastMinute), healthyAgent("b", "b", "", 0, lastMinute)), nil},
		{"a rollout stalls", withA(upgraded("b", "1", 40)), []firing{{"VersionSkew", "", 101, 180}}},
		{"a rollout from agents without the metric stalls, and then ends", merged(upgraded("a", "", 120), upgraded("b", "", 40)), []firing{{"VersionSkew", "", 101, 120}}},
		{"a surge never takes over", withA(healthyAgent("a", "next", "2", 40, lastMinute)), []firing{{"VersionSkew", "", 70, 180}}},
		{"nodes that come and go are not progress", withA(
			healthyAgent("b", "b", "2", 0, 49), healthyAgent("c", "c", "2", 50, 99), healthyAgent("d", "d", "2", 100, lastMinute),
		), []firing{{"VersionSkew", "", 30, 180}}},
		{"two clusters may differ", history{
			`istio_cni_build_info{cluster="east",node="a",version="1"}`: "1x180", `up{k8s_app="istio-cni-node",cluster="east",node="a"}`: "1x180",
			`istio_cni_build_info{cluster="west",node="a",version="2"}`: "1x180", `up{k8s_app="istio-cni-node",cluster="west",node="a"}`: "1x180",
		}, nil},
	}
}

// unitTest asks promtool for the first and the last minute at which each alert fired.
func (s scenario) unitTest() map[string]any {
	var first, last []map[string]any
	for _, f := range s.want {
		identity := fmt.Sprintf(`{alertname="IstioCNI%s",node=%q}`, f.alert, f.node)
		identity = strings.Replace(identity, `,node=""`, "", 1)
		first = append(first, map[string]any{"labels": identity, "value": f.first})
		last = append(last, map[string]any{"labels": identity, "value": f.last})
	}
	const minutes = `sum by (alertname, node) (%s_over_time(timestamp(ALERTS{alertstate="firing"})[4h:1m])) / 60`
	end := fmt.Sprint(lastMinute, "m")
	return map[string]any{"name": s.name, "interval": "1m", "input_series": s.history.series(), "promql_expr_test": []map[string]any{
		{"expr": fmt.Sprintf(minutes, "min"), "eval_time": end, "exp_samples": first},
		{"expr": fmt.Sprintf(minutes, "max"), "eval_time": end, "exp_samples": last},
	}}
}

func (h history) series() (series []map[string]string) {
	for name, samples := range h {
		series = append(series, map[string]string{"series": name, "values": samples})
	}
	return series
}

func promtool(t *testing.T, args ...string) {
	t.Helper()
	cmd := exec.Command(testenv.Program(t, "promtool"), args...)
	cmd.Env = testenv.BriefEnv("TMPDIR=" + t.TempDir())
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("promtool %s: %v\n%s", args[0], err, out)
	}
}

func runUnitTest(t *testing.T, rules ruleGroups, test map[string]any) {
	t.Helper()
	promtool(t, "test", "rules", yamlFile(t, map[string]any{"rule_files": []string{yamlFile(t, rules)}, "evaluation_interval": "1m", "tests": []any{test}}))
}

func TestWhenEachAlertFires(t *testing.T) {
	rules := render(t, monitoringOn).rules(t)
	promtool(t, "check", "rules", "--lint-fatal", rulesFile, yamlFile(t, rules))
	var fired []string
	for _, s := range scenarios() {
		t.Run(s.name, func(t *testing.T) { runUnitTest(t, rules, s.unitTest()) })
		for _, f := range s.want {
			fired = append(fired, "IstioCNI"+f.alert)
		}
	}
	for _, r := range rules.alerts() {
		if !slices.Contains(fired, r.Alert) {
			t.Errorf("no scenario makes %s fire", r.Alert)
		}
	}
}

func TestTheUsersAlertLabelsStayText(t *testing.T) {
	rules := render(t, `monitoring: {prometheusRule: {enabled: true, alertLabels: {team: '{{{ $value }} "a" {{', tier: 1000000, severity: page}}}`).rules(t)
	runUnitTest(t, rules, map[string]any{"interval": "1m", "promql_expr_test": []map[string]any{{
		"expr": "sum by (team, tier, severity) (ALERTS)", "eval_time": "1m",
		"exp_samples": []map[string]any{{"labels": `{team="{{{ $value }} \"a\" {{",tier="1000000",severity="page"}`, "value": 1}},
	}}})
}
