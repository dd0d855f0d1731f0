package iptables

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/netfilter"
	"github.com/mesh-capture/istio-cni/internal/netfilter/detect"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// extension is a match or a target, which both flavours get from the same module.
type extension struct {
	name, module string
	target       bool
}

var targetExtensions = map[capture.ActionKind]extension{
	capture.Redirect:    {"REDIRECT", "xt_REDIRECT", true},
	capture.TProxy:      {"TPROXY", "xt_TPROXY", true},
	capture.SetMark:     {"MARK", "xt_mark", true},
	capture.SetConnMark: {"CONNMARK", "xt_connmark", true},
	capture.SaveMark:    {"CONNMARK", "xt_connmark", true},
	capture.RestoreMark: {"CONNMARK", "xt_connmark", true},
	capture.SetZone:     {"CT", "xt_CT", true},
}

// extensionsOf lists those that appendChains uses for the rules.
func extensionsOf(rules capture.Ruleset) []extension {
	var used []extension
	use := func(needed bool, e extension) {
		if needed && !slices.Contains(used, e) {
			used = append(used, e)
		}
	}
	for _, t := range rules {
		for _, c := range t.Chains {
			for _, r := range c.Rules {
				m := r.Match
				ports := len(m.DestPort.Items)
				multiport := ports > maxPlainPorts || ports > 1 && m.DestPort.Not || len(m.SourcePort.Items) > 1
				use(multiport, extension{name: "multiport", module: "xt_multiport"})
				use(!multiport && ports+len(m.SourcePort.Items) > 0, extension{name: m.Protocol.String(), module: "xt_tcpudp"})
				use(len(m.UID.Items)+len(m.GID.Items) > 0, extension{name: "owner", module: "xt_owner"})
				use(len(m.Mark.Items) > 0, extension{name: "mark", module: "xt_mark"})
				use(len(m.ConnMark.Items) > 0, extension{name: "connmark", module: "xt_connmark"})
				use(m.State != 0, extension{name: "conntrack", module: "xt_conntrack"})
				target, isExtension := targetExtensions[r.Action.Kind]
				use(isExtension, target)
			}
		}
	}
	return used
}

// Modules lists the kernel modules that the rules need, apart from nf_tables' own for the nft flavour.
// To ask for a legacy table's module creates the table, so do that in a temporary namespace if possible.
func (d Driver) Modules(rules capture.Ruleset) netfilter.Modules {
	var modules netfilter.Modules
	// One module serves both families, so extensions are asked for in the family of the first table.
	family, ask := capture.IPv4, askNftCompat
	if len(rules) > 0 {
		family = rules[0].Family
	}
	if d.isLegacy() {
		ask = askLegacy
		for _, t := range rules {
			f := legacyFamilies[t.Family]
			modules.Add(netfilter.Module{Name: f.module, Absent: func() bool { return d.lacksLegacy(t.TableID) }})
			modules.Add(netfilter.Module{Name: f.tablePrefix + string(t.Name), Absent: func() bool {
				return errors.Is(detect.AskLegacy(t.Family, soGetInfo, string(t.Name), infoLength), unix.ENOENT)
			}})
		}
	} else {
		// Without the subsystem any question gives EINVAL, whereas a missing extension gives ENOENT.
		modules.Add(netfilter.Module{Name: "nft_compat", Gateway: true, Absent: func() bool {
			return errors.Is(askNftCompat(family, targetExtensions[capture.Redirect]), unix.EINVAL)
		}})
	}
	for _, e := range extensionsOf(rules) {
		modules.Add(netfilter.Module{Name: e.module, Absent: func() bool { return errors.Is(ask(family, e), unix.ENOENT) }})
	}
	return modules
}

// lacksLegacy reports whether the legacy flavour's own module is missing for a table's family. The kernel
// does not load that one on demand. iptables does, so it is given the chance.
func (d Driver) lacksLegacy(id capture.TableID) bool {
	unloaded := func() bool { return errors.Is(askLegacy(id.Family, standardTarget), unix.ENOPROTOOPT) }
	if !unloaded() {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), modprobeTimeout)
	defer cancel()
	err := d.restore(ctx, script{id.Family, []byte("*" + id.Name + "\nCOMMIT\n")})
	return !errors.Is(err, exec.ErrNotFound) && ctx.Err() == nil && unloaded()
}

const modprobeTimeout = 10 * time.Second

// LegacyIsLoaded reports whether the legacy flavour has every match and target of the rules at hand. If
// not, they may just be unused so far. It loads nothing and creates no table.
func LegacyIsLoaded(rules capture.Ruleset) bool {
	for i, t := range rules {
		prefix := "/proc/thread-self/net/" + legacyFamilies[t.Family].module
		matches, _ := os.ReadFile(prefix + "_matches") // both are absent until that module is loaded
		targets, _ := os.ReadFile(prefix + "_targets")
		loaded := strings.Fields(string(matches) + string(targets))
		if slices.ContainsFunc(extensionsOf(rules[i:i+1]), func(e extension) bool { return !slices.Contains(loaded, e.name) }) {
			return false
		}
	}
	return true
}

// The socket options and sizes in linux/netfilter_ipv4/ip_tables.h, netfilter_ipv6/ip6_tables.h and netfilter/x_tables.h.
const soGetInfo, infoLength, revisionLength = 64, 84, 30

// standardTarget is ACCEPT, RETURN and the jumps, which are part of the flavour itself.
var standardTarget = extension{target: true}

type legacyFamily struct {
	module, tablePrefix           string
	matchRevision, targetRevision int
}

var legacyFamilies = map[capture.Family]legacyFamily{
	capture.IPv4: {"ip_tables", "iptable_", 66, 67},
	capture.IPv6: {"ip6_tables", "ip6table_", 68, 69},
}

// askLegacy asks for revision 0 of an extension. One that has only later revisions gives EPROTONOSUPPORT.
func askLegacy(family capture.Family, e extension) error {
	f := legacyFamilies[family]
	option := f.matchRevision
	if e.target {
		option = f.targetRevision
	}
	return detect.AskLegacy(family, option, e.name, revisionLength)
}

// askNftCompat is askLegacy for the nft flavour.
func askNftCompat(family capture.Family, e extension) error {
	const compatGet = 0 // NFNL_MSG_COMPAT_GET
	ae := netlink.NewAttributeEncoder()
	ae.ByteOrder = binary.BigEndian
	ae.String(unix.NFTA_COMPAT_NAME, e.name)
	ae.Uint32(unix.NFTA_COMPAT_REV, 0)
	var kind uint32
	if e.target {
		kind = 1
	}
	ae.Uint32(unix.NFTA_COMPAT_TYPE, kind)
	attributes, err := ae.Encode()
	if err != nil {
		return err
	}
	body := append([]byte{byte(detect.NftablesFamily(family)), unix.NFNETLINK_V0, 0, 0}, attributes...)
	request, err := netlink.Message{Data: body, Header: netlink.Header{
		Length: uint32(unix.NLMSG_HDRLEN + len(body)), Type: unix.NFNL_SUBSYS_NFT_COMPAT<<8 | compatGet, Flags: netlink.Request,
	}}.MarshalBinary()
	if err != nil {
		return err
	}
	return askOnce(request)
}

// askOnce returns the error in the first answer to a netfilter request. The library cannot be used: the
// kernel marks nft_compat's one answer as the first of several, and the library would wait for the rest.
func askOnce(request []byte) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if _, err := unix.Write(fd, request); err != nil { // the kernel has answered by the time that this returns
		return err
	}
	answer := make([]byte, unix.NLMSG_HDRLEN+4)
	if _, err := unix.Read(fd, answer); err != nil {
		return err
	}
	if kind := binary.NativeEndian.Uint16(answer[4:]); kind == unix.NLMSG_ERROR {
		return unix.Errno(-int32(binary.NativeEndian.Uint32(answer[unix.NLMSG_HDRLEN:])))
	}
	return nil
}
