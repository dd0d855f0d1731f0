package nftables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// batch is one transaction, which the kernel applies whole or not at all. It keeps any error in building
// a message for commit to return.
//
// The library has a batch too, but it asks the kernel to echo and acknowledge every message, and reading
// those takes longer than writing the rules. This one asks for a single answer.
type batch struct {
	messages []netlink.Message
	bytes    int
	err      error
}

// elementsPerMessage keeps a list of IPv6 elements inside a netlink attribute's 64 KiB.
const elementsPerMessage = 1000

// tableAttribute is the table's name in every kind of message that we send.
const tableAttribute = 1

type attrs = netlink.AttributeEncoder

func (b *batch) add(kind netlink.HeaderType, flags netlink.HeaderFlags, table *nft.Table, more func(*attrs)) {
	ae := netlink.NewAttributeEncoder()
	ae.ByteOrder = binary.BigEndian
	ae.String(tableAttribute, table.Name)
	if more != nil {
		more(ae)
	}
	data, err := ae.Encode()
	b.err = errors.Join(b.err, err)
	b.bytes += len(data) + 2*unix.NLMSG_HDRLEN
	b.messages = append(b.messages, netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | kind, Flags: netlink.Request | flags},
		Data:   append([]byte{byte(table.Family), unix.NFNETLINK_V0, 0, 0}, data...),
	})
}

func nest(ae *attrs, kind uint16, fill func(*attrs)) {
	ae.Nested(kind, func(inner *attrs) error { fill(inner); return nil })
}

func (b *batch) addTable(t *nft.Table) { b.add(unix.NFT_MSG_NEWTABLE, netlink.Create, t, nil) }

func (b *batch) deleteTable(t *nft.Table) { b.add(unix.NFT_MSG_DELTABLE, 0, t, nil) }

func (b *batch) deleteRules(t *nft.Table) { b.add(unix.NFT_MSG_DELRULE, 0, t, nil) }

func (b *batch) deleteChain(t *nft.Table, name string) {
	b.add(unix.NFT_MSG_DELCHAIN, 0, t, func(ae *attrs) { ae.String(unix.NFTA_CHAIN_NAME, name) })
}

func (b *batch) deleteSet(t *nft.Table, name string) {
	b.add(unix.NFT_MSG_DELSET, 0, t, func(ae *attrs) { ae.String(unix.NFTA_SET_NAME, name) })
}

// addChain takes netlink.Excl to fail if the chain exists.
func (b *batch) addChain(c *nft.Chain, flags netlink.HeaderFlags) {
	b.add(unix.NFT_MSG_NEWCHAIN, netlink.Create|flags, c.Table, func(ae *attrs) {
		ae.String(unix.NFTA_CHAIN_NAME, c.Name)
		if c.Hooknum != nil {
			ae.String(unix.NFTA_CHAIN_TYPE, string(c.Type))
			nest(ae, unix.NFTA_CHAIN_HOOK, func(ae *attrs) {
				ae.Uint32(unix.NFTA_HOOK_HOOKNUM, uint32(*c.Hooknum))
				ae.Int32(unix.NFTA_HOOK_PRIORITY, int32(*c.Priority))
			})
		}
	})
}

// addSet adds a set of intervals.
func (b *batch) addSet(t *nft.Table, name string, key nft.SetDatatype, elements []nft.SetElement) {
	b.add(unix.NFT_MSG_NEWSET, netlink.Create, t, func(ae *attrs) {
		ae.String(unix.NFTA_SET_NAME, name)
		ae.Uint32(unix.NFTA_SET_ID, uint32(len(b.messages)))
		ae.Uint32(unix.NFTA_SET_FLAGS, unix.NFT_SET_INTERVAL)
		ae.Uint32(unix.NFTA_SET_KEY_TYPE, key.GetNFTMagic())
		ae.Uint32(unix.NFTA_SET_KEY_LEN, key.Bytes)
	})
	for chunk := range slices.Chunk(elements, elementsPerMessage) {
		b.add(unix.NFT_MSG_NEWSETELEM, netlink.Create, t, func(ae *attrs) {
			ae.String(unix.NFTA_SET_ELEM_LIST_SET, name)
			nest(ae, unix.NFTA_SET_ELEM_LIST_ELEMENTS, func(ae *attrs) {
				for _, element := range chunk {
					nest(ae, unix.NFTA_LIST_ELEM, func(ae *attrs) {
						nest(ae, unix.NFTA_SET_ELEM_KEY, func(ae *attrs) { ae.Bytes(unix.NFTA_DATA_VALUE, element.Key) })
						if element.IntervalEnd {
							ae.Uint32(unix.NFTA_SET_ELEM_FLAGS, unix.NFT_SET_ELEM_INTERVAL_END)
						}
					})
				}
			})
		})
	}
}

func (b *batch) addRule(t *nft.Table, chain, comment string, exprs []expr.Any) {
	b.add(unix.NFT_MSG_NEWRULE, netlink.Create|netlink.Append, t, func(ae *attrs) {
		ae.String(unix.NFTA_RULE_CHAIN, chain)
		ae.Bytes(unix.NFTA_RULE_USERDATA, userdata.AppendString(nil, userdata.TypeComment, comment))
		nest(ae, unix.NFTA_RULE_EXPRESSIONS, func(ae *attrs) {
			for _, e := range exprs {
				ae.Do(netlink.Nested|unix.NFTA_LIST_ELEM, func() ([]byte, error) { return expr.Marshal(byte(t.Family), e) })
			}
		})
	})
}

func (b *batch) commit() error {
	if b.err == nil && len(b.messages) > 0 {
		b.err = b.send()
	}
	if b.err != nil {
		return fmt.Errorf("write the nftables rules: %w", b.err)
	}
	return nil
}

func (b *batch) send() error {
	const defaultSocketBuffer = 200 << 10
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	if b.bytes > defaultSocketBuffer { // a batch must go in one write
		if err := conn.SetWriteBuffer(b.bytes); err != nil {
			return err
		}
	}
	marker := func(kind netlink.HeaderType) []netlink.Message {
		return []netlink.Message{{Header: netlink.Header{Type: kind, Flags: netlink.Request}, Data: []byte{0, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}}}
	}
	b.messages[len(b.messages)-1].Header.Flags |= netlink.Acknowledge
	if _, err := conn.SendMessages(slices.Concat(marker(unix.NFNL_MSG_BATCH_BEGIN), b.messages, marker(unix.NFNL_MSG_BATCH_END))); err != nil {
		return err
	}
	// The first answer is the first error, if there is one. ENOBUFS comes before it if many followed.
	if _, err = conn.Receive(); errors.Is(err, unix.ENOBUFS) {
		if _, first := conn.Receive(); first != nil {
			return first
		}
	}
	return err
}
