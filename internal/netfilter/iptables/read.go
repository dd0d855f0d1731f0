package iptables

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	goiptables "github.com/coreos/go-iptables/iptables"

	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// Read returns the tables that have the policy's chains, with their counters and their built-in chains.
func (d Driver) Read(ctx context.Context) (capture.Ruleset, error) {
	found, err := detect.Scan()
	if err != nil {
		return nil, err
	}
	return d.readTables(ctx, found)
}

// readTables starts one process for each family, unless iptables-save leaves a table out.
func (d Driver) readTables(ctx context.Context, found detect.Tables) (rules capture.Ruleset, err error) {
	found = found.On(d.Backend).Of(d.Policy)
	if len(found) == 0 {
		return nil, nil
	}
	err = d.withHostFilesHidden(false, func() (err error) {
		saved := map[capture.Family]map[capture.TableName]listing{}
		for _, t := range found {
			if saved[t.Family] == nil {
				saved[t.Family] = d.save(ctx, t.Family)
			}
			lines, whole := saved[t.Family][t.Name]
			if !whole {
				if lines, err = d.listEachChain(ctx, t); err != nil {
					return fmt.Errorf("list the %v rules: %w", t.TableID, err)
				}
			}
			rules = append(rules, lines.parse(t))
		}
		return nil
	})
	return rules, err
}

// listing has the rules of a table's chains, as `iptables -v -S` prints them.
type listing map[capture.ChainName][]string

func (l listing) parse(found detect.Table) capture.Table {
	table := capture.Table{TableID: found.TableID}
	for _, name := range found.Chains {
		chain := capture.Chain{Name: name}
		for _, line := range l[name] {
			chain.Rules = append(chain.Rules, parseRule(found.Policy, found.Family, name, line))
		}
		table.Chains = append(table.Chains, chain)
	}
	classifyForeignRules(table)
	return table
}

// save returns the tables that iptables-save prints, which is none if it fails. The nft flavour leaves out, or
// fails on, a table in which other software has native nftables rules. listEachChain can still read ours there,
// and reports any other cause of the failure.
func (d Driver) save(ctx context.Context, family capture.Family) map[capture.TableName]listing {
	var output []byte
	if path, err := d.Program(family, "-save"); err == nil {
		cmd := exec.CommandContext(ctx, path, "--counters")
		cmd.Env, cmd.WaitDelay = environment(), pipeGrace
		if printed, err := cmd.Output(); err == nil {
			output = printed
		}
	}
	return parseSaved(string(output))
}

// parseSaved returns the tables that are whole in the output of `iptables-save --counters`.
func parseSaved(output string) map[capture.TableName]listing {
	tables := map[capture.TableName]listing{}
	name, current := "", listing{}
	for line := range strings.SplitSeq(output, "\n") {
		counters, rule, isRule := strings.Cut(line, "] -A ")
		switch {
		case strings.HasPrefix(line, "*"):
			name, current = line[1:], listing{}
		case line == "COMMIT":
			tables[capture.TableName(name)] = current
		case isRule && strings.HasPrefix(counters, "["):
			packets, bytes, _ := strings.Cut(counters[1:], ":")
			chain, _, _ := strings.Cut(rule, " ")
			current[capture.ChainName(chain)] = append(current[capture.ChainName(chain)], fmt.Sprintf("-A %s -c %s %s%s", chain, packets, bytes, rule[len(chain):]))
		}
	}
	return tables
}

// listEachChain starts a process for each chain.
func (d Driver) listEachChain(ctx context.Context, found detect.Table) (listing, error) {
	client, err := d.client(found.Family)
	if err != nil {
		return nil, err
	}
	chains := listing{}
	for _, name := range found.Chains {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		lines, err := client.ListWithCounters(string(found.Name), string(name))
		if err != nil {
			return nil, err
		}
		chains[name] = slices.DeleteFunc(lines, func(line string) bool { return !strings.HasPrefix(line, "-A ") })
	}
	return chains, nil
}

func (d Driver) client(family capture.Family) (*goiptables.IPTables, error) {
	path, err := d.Program(family, "")
	if err != nil {
		return nil, err
	}
	// go-iptables gives its children this process's environment and takes no other.
	if d.isLegacy() && os.Getenv(lockVariable) != privateLock {
		if err := os.Setenv(lockVariable, privateLock); err != nil {
			return nil, err
		}
	}
	return goiptables.New(goiptables.Path(path), goiptables.Timeout(lockWaitSeconds))
}
