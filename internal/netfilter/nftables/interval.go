package nftables

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"net/netip"
	"slices"

	nft "github.com/google/nftables"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// interval is the big-endian keys from first to last, both included. Ports and prefixes are both intervals to the kernel.
type interval struct{ first, last []byte }

func portInterval(r capture.PortRange) interval {
	return interval{bigEndian16(r.First), bigEndian16(r.Last)}
}

func (i interval) ports() (capture.PortRange, bool) {
	if len(i.first) != 2 || len(i.last) != 2 {
		return capture.PortRange{}, false
	}
	return capture.PortRange{First: binary.BigEndian.Uint16(i.first), Last: binary.BigEndian.Uint16(i.last)}, true
}

func prefixInterval(p netip.Prefix) interval {
	last := p.Addr().AsSlice()
	for bit := p.Bits(); bit < len(last)*8; bit++ {
		last[bit/8] |= 0x80 >> (bit % 8)
	}
	return interval{p.Addr().AsSlice(), last}
}

func (i interval) prefix() (netip.Prefix, bool) {
	addr, ok := netip.AddrFromSlice(i.first)
	if !ok || len(i.last) != len(i.first) {
		return netip.Prefix{}, false
	}
	length := addr.BitLen()
	for n := range i.first {
		length -= bits.OnesCount8(i.first[n] ^ i.last[n])
	}
	p := netip.PrefixFrom(addr, length)
	return p, p == p.Masked() && bytes.Equal(prefixInterval(p).last, i.last)
}

// elements writes each interval as its start and the key just past its end. One that runs to the
// highest key has no end.
func elements[T any](items []T, toInterval func(T) interval) []nft.SetElement {
	all := make([]nft.SetElement, 0, 2*len(items))
	for _, item := range items {
		i := toInterval(item)
		all = append(all, nft.SetElement{Key: i.first})
		if end, ok := after(i.last); ok {
			all = append(all, nft.SetElement{Key: end, IntervalEnd: true})
		}
	}
	return all
}

// intervals is the reverse of elements.
func intervals(all []nft.SetElement) []interval {
	slices.SortFunc(all, func(a, b nft.SetElement) int {
		if order := bytes.Compare(a.Key, b.Key); order != 0 || a.IntervalEnd == b.IntervalEnd {
			return order
		}
		if a.IntervalEnd {
			return -1
		}
		return 1
	})
	var found []interval
	for n, e := range all {
		if e.IntervalEnd {
			continue
		}
		end := make([]byte, len(e.Key))
		if n+1 < len(all) {
			end = all[n+1].Key
		}
		found = append(found, interval{e.Key, before(end)})
	}
	return found
}

// after returns the next key, unless this is the highest.
func after(key []byte) (next []byte, ok bool) {
	next = slices.Clone(key)
	for n := range slices.Backward(next) {
		next[n]++
		if next[n] != 0 {
			return next, true
		}
	}
	return nil, false
}

// before returns the previous key. Before the lowest comes the highest.
func before(key []byte) []byte {
	previous := slices.Clone(key)
	for n := range slices.Backward(previous) {
		previous[n]--
		if previous[n] != 0xff {
			break
		}
	}
	return previous
}
