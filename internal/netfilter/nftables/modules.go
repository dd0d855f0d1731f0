package nftables

import (
	"errors"
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// CoreModules are those that any rules in nf_tables need, including those of iptables' nft flavour.
func CoreModules() netfilter.Modules {
	return netfilter.Modules{
		{Name: "nf_tables", Gateway: true, Absent: func() bool {
			return refused(func(*batch, *nft.Table) {}, unix.EPROTONOSUPPORT, unix.EOPNOTSUPP, unix.EINVAL)
		}},
		{Name: "nft_chain_nat", Absent: func() bool {
			return refused(func(b *batch, t *nft.Table) {
				b.addChain(&nft.Chain{Table: t, Name: "nat", Type: nft.ChainTypeNAT, Hooknum: nft.ChainHookOutput, Priority: nft.ChainPriorityNATDest}, 0)
			}, unix.ENOENT, unix.EOPNOTSUPP)
		}},
		moduleFor("nft_counter", &expr.Counter{}), // part of nf_tables in newer kernels
	}
}

// Modules lists the kernel modules that the rules need.
func (d Driver) Modules(rules capture.Ruleset) netfilter.Modules {
	modules := CoreModules()
	for _, t := range rules {
		for _, c := range t.Chains {
			for _, r := range c.Rules {
				action := actionExprs(capture.IPv4, r.Action)
				switch r.Action.Kind {
				case capture.Redirect:
					modules.Add(moduleFor("nft_redir", action...))
				case capture.TProxy:
					modules.Add(moduleFor("nft_tproxy", action...))
				}
				usesConntrack := slices.ContainsFunc(action, func(e expr.Any) bool { _, is := e.(*expr.Ct); return is })
				if usesConntrack || r.Match.State != 0 || len(r.Match.ConnMark.Items) > 0 {
					modules.Add(moduleFor("nft_ct", &expr.Ct{Key: expr.CtKeySTATE, Register: register}))
				}
			}
		}
	}
	return modules
}

// moduleFor describes the module without which the kernel does not know these expressions.
func moduleFor(name string, exprs ...expr.Any) netfilter.Module {
	return netfilter.Module{Name: name, Absent: func() bool {
		return refused(func(b *batch, t *nft.Table) {
			b.addChain(&nft.Chain{Table: t, Name: "rule"}, 0)
			b.addRule(t, "rule", name, exprs)
		}, unix.ENOENT)
	}}
}

// refused reports whether the kernel answers a trial with one of the errors. The trial's table is made
// and deleted in one transaction, so it never exists.
func refused(fill func(*batch, *nft.Table), answers ...error) bool {
	var b batch
	table := &nft.Table{Family: nft.TableFamilyIPv4, Name: "istio-cni-trial"}
	b.addTable(table)
	fill(&b, table)
	b.deleteTable(table)
	err := b.commit()
	return slices.ContainsFunc(answers, func(answer error) bool { return errors.Is(err, answer) })
}
