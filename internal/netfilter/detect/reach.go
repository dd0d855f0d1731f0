package detect

import (
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// chainReader returns the chains that one chain jumps to, and whether it has any rule.
type chainReader func(capture.ChainName) (jumps []capture.ChainName, hasRules bool, err error)

// Reaches reports whether jumps lead from a built-in chain to the goal, and the goal has rules. Hooked
// tells of the first jump only, so it misses a chain further on that has been emptied. The rules' matches
// are not looked at. Like Scan it starts no process, and must run in the table's namespace.
//
// Istio's own nftables tables have other chain names, so nothing is ever reached there.
func (t Table) Reaches(hook, goal capture.ChainName) (bool, error) {
	if !slices.Contains(t.Hooked, hook) || !slices.Contains(t.Chains, goal) {
		return false, nil
	}
	read := t.readNfTablesChain
	if t.Backend == netfilter.IptablesLegacy {
		var err error
		if read, err = t.legacyChainReader(); err != nil {
			return false, fmt.Errorf("read the legacy %v table: %w", t.TableID, err)
		}
	}
	found := []capture.ChainName{hook}
	for i := 0; i < len(found); i++ {
		jumps, hasRules, err := read(found[i])
		if err != nil {
			return false, fmt.Errorf("read the chain %s in %v: %w", found[i], t.TableID, err)
		}
		if found[i] == goal {
			return hasRules, nil
		}
		for _, next := range jumps {
			if t.Policy.Owns(next) && !slices.Contains(found, next) {
				found = append(found, next)
			}
		}
	}
	return false, nil
}

func (t Table) readNfTablesChain(chain capture.ChainName) (jumps []capture.ChainName, hasRules bool, err error) {
	table, name := &nftables.Table{Name: string(t.Name), Family: NftablesFamily(t.Family)}, string(chain)
	native := t.Backend == netfilter.Nftables
	if native {
		table.Name, name = t.Policy.TablePrefix+table.Name, t.Policy.NftablesChain(chain)
		if t.Policy.Inet {
			table.Family = nftables.TableFamilyINet
		}
	}
	rules, known := t.listed[name]
	if !known {
		rules, err = new(nftables.Conn).GetRules(table, &nftables.Chain{Name: name})
	}
	for _, rule := range rules {
		exprs, applies := ForFamily(rule.Exprs, t.Family)
		hasRules = hasRules || applies
		for _, e := range exprs {
			verdict, ok := e.(*expr.Verdict)
			switch {
			case !ok || verdict.Chain == "":
			case native:
				jumps = append(jumps, t.Policy.ChainFromNftables(verdict.Chain))
			default:
				jumps = append(jumps, capture.ChainName(verdict.Chain))
			}
		}
	}
	return jumps, hasRules, err
}

// legacyChainReader copies the table out of the kernel once. legacyFamily.scan describes the layout.
func (t Table) legacyChainReader() (chainReader, error) {
	f := legacyFamilies[t.Family]
	info, entries, err := f.fetch(string(t.Name))
	if err != nil {
		return nil, err
	}
	// chainAt has the offset of each chain's first entry. The built-in chains that no policy hooks into
	// are there without a name, since each ends the chain before it.
	chainAt := map[int]capture.ChainName{}
	hookNames := map[int]capture.ChainName{unix.NF_INET_PRE_ROUTING: capture.Prerouting, unix.NF_INET_LOCAL_OUT: capture.Output}
	const infoValidHooks = 32
	for hook := range unix.NF_INET_NUMHOOKS {
		if u32(info, infoValidHooks)&(1<<hook) != 0 {
			chainAt[u32(info, infoHookEntry+4*hook)] = hookNames[hook]
		}
	}
	verdicts, entryCount := map[capture.ChainName][]int{}, map[capture.ChainName]int{}
	var chain capture.ChainName
	for entry := range f.walk(entries) {
		if name, starts := chainAt[entry.Offset]; starts {
			chain = name
		}
		switch entry.Target {
		case "ERROR":
			chainAt[entry.Next] = capture.ChainName(unix.ByteSliceToString(entry.TargetData))
			continue
		case "":
			verdicts[chain] = append(verdicts[chain], u32(entry.TargetData, 0))
		}
		entryCount[chain]++
	}
	return func(chain capture.ChainName) (jumps []capture.ChainName, hasRules bool, err error) {
		for _, offset := range verdicts[chain] {
			if name, isJump := chainAt[offset]; isJump {
				jumps = append(jumps, name)
			}
		}
		return jumps, entryCount[chain] > 1, nil // the last entry is the chain's own RETURN
	}, nil
}
