package hostprobe

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// ipsetListing is one message of the kernel's listing of a set with one entry, made by another library than the one that reads it.
func ipsetListing(addr netip.Addr, comment string) []byte {
	entries := nl.NewRtAttr(nl.IPSET_ATTR_ADT|unix.NLA_F_NESTED, nil)
	entry := entries.AddRtAttr(nl.IPSET_ATTR_DATA|unix.NLA_F_NESTED, nil)
	entry.AddRtAttr(nl.IPSET_ATTR_IP|unix.NLA_F_NESTED, nil).AddRtAttr(nl.IPSET_ATTR_IPADDR_IPV4, addr.AsSlice())
	entry.AddRtAttr(nl.IPSET_ATTR_COMMENT, nl.ZeroTerminated(comment))
	return append(nl.NewRtAttr(nl.IPSET_ATTR_TYPENAME, nl.ZeroTerminated(ipsetType)).Serialize(), entries.Serialize()...)
}

// FuzzIPSetListing checks that an entry is read with its pod's UID, whatever message came before it.
func FuzzIPSetListing(f *testing.F) {
	v4, v6 := netip.MustParseAddr("192.0.2.7"), netip.MustParseAddr("2001:db8::7")
	f.Add(ipsetListing(v6, "other"), v4.AsSlice(), "0b6f0a52-5f0e-4c1e-9d57-1b0d3c1f7a11")
	f.Add(ipsetListing(v6, "other")[:30], v6.AsSlice(), "")
	f.Fuzz(func(t *testing.T, earlier, ip []byte, uid string) {
		set := &ipset{entries: owners{}}
		_ = set.decode(earlier) // it may be damaged
		for addr := range set.entries {
			if !addr.IsValid() || addr.Is4In6() {
				t.Errorf("% x gives the entry %v", earlier, addr)
			}
		}
		addr, isAddr := netip.AddrFromSlice(ip)
		if !isAddr || len(uid) > maxUIDLength || strings.Contains(uid, "\x00") {
			return
		}
		if err := set.decode(ipsetListing(addr, uid)); err != nil || set.kind != ipsetType || !set.entries.has(addr.Unmap()) || set.entries[addr.Unmap()] != uid {
			t.Errorf("%v of %q is read as %+v (%v)", addr, uid, set, err)
		}
	})
}
