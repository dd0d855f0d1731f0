package detect

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"io"
	"slices"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
)

// Checksummer takes checksums of one policy's rules in one namespace. The zero value is ready for use.
type Checksummer struct {
	mu sync.Mutex
	// generation is that of nf_tables just before nfTablesSum was taken. The kernel never gives zero.
	generation  uint32
	nfTablesSum uint64
}

// Sum covers a policy's chains on every backend, and the built-in chains that lead to them. It changes
// when a rule there is added, deleted, moved or replaced, and not as packets are counted. It reads the
// rules in nf_tables only if something has been committed there since the last call.
func (c *Checksummer) Sum(policy *netfilter.Policy) (uint64, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if generation := nfTablesGeneration(); generation == 0 || generation != c.generation {
		sum := fnv.New64a()
		if err := describeNfTables(sum, policy); err != nil {
			return 0, fmt.Errorf("read the nf_tables rules: %w", err)
		}
		c.generation, c.nfTablesSum = generation, sum.Sum64()
	}
	sum := fnv.New64a()
	fmt.Fprintln(sum, c.nfTablesSum)
	legacy, err := listLegacy()
	for _, o := range legacy {
		fmt.Fprintln(sum, o.TableID, o.revision)
	}
	return sum.Sum64(), err
}

// nfTablesGeneration returns the number that the kernel raises with each commit in the calling thread's
// namespace, or zero if it cannot be had. The nftables library has no call for it.
func nfTablesGeneration() (generation uint32) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return 0
	}
	defer conn.Close()
	header := []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, 0}
	answers, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETGEN, Flags: netlink.Request}, Data: header,
	})
	if err != nil || len(answers) != 1 {
		return 0
	}
	attributes, err := netlink.NewAttributeDecoder(answers[0].Data[len(header):])
	if err != nil {
		return 0
	}
	attributes.ByteOrder = binary.BigEndian
	for attributes.Next() {
		if attributes.Type() == unix.NFTA_GEN_ID {
			generation = attributes.Uint32()
		}
	}
	return generation
}

func describeNfTables(w io.Writer, policy *netfilter.Policy) error {
	conn, err := nftables.New(nftables.AsLasting())
	var tables []*nftables.Table
	if err == nil {
		defer conn.CloseLasting() //nolint:errcheck // nothing was written
		tables, err = conn.ListTables()
	}
	if lacksNfTables(err) {
		return nil
	} else if err != nil {
		return err
	}
	chains, err := conn.ListChains()
	if err != nil {
		return err
	}
	for _, table := range tables {
		outlines := recognize(*table)
		if len(outlines) == 0 || outlines[0].owner != nil && outlines[0].owner != policy {
			continue
		}
		o := outlines[0]
		fmt.Fprintln(w, table.Family, table.Name, table.Flags)
		for _, chain := range chains {
			name := o.chainName(chain.Name)
			matters := o.owner != nil || policy.Owns(name) || slices.Contains(policy.Hooks, name)
			if matters && chain.Table.Name == table.Name && chain.Table.Family == table.Family {
				if err := describeChain(w, conn, chain); err != nil {
					return err
				}
			}
		}
		if o.owner != nil {
			if err := describeSets(w, conn, table); err != nil {
				return err
			}
		}
	}
	return nil
}

func describeChain(w io.Writer, conn *nftables.Conn, chain *nftables.Chain) error {
	fmt.Fprintln(w, chain.Name, chain.Type)
	if chain.Hooknum != nil && chain.Priority != nil && chain.Policy != nil {
		fmt.Fprintln(w, *chain.Hooknum, *chain.Priority, *chain.Policy)
	}
	rules, err := conn.GetRules(chain.Table, chain)
	for _, rule := range rules {
		fmt.Fprintln(w, rule.Handle)
		// A rule that is replaced keeps its handle.
		for _, e := range rule.Exprs {
			if _, counts := e.(*expr.Counter); !counts {
				data, _ := expr.Marshal(byte(chain.Table.Family), e) // one that the library cannot write is known by its type
				fmt.Fprintf(w, "%T %x\n", e, data)
			}
		}
	}
	return err
}

func describeSets(w io.Writer, conn *nftables.Conn, table *nftables.Table) error {
	sets, err := conn.GetSets(table)
	for _, set := range sets {
		elements, err := conn.GetSetElements(set)
		if err != nil {
			return err
		}
		for _, element := range elements {
			fmt.Fprintf(w, "%s %x %t\n", set.Name, element.Key, element.IntervalEnd)
		}
	}
	return err
}
