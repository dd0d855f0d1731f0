package iptablescmd

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/user"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/mesh-capture/istio-cni/internal/envflag"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// textSetting is a setting given as text, by a flag or only by a variable.
type textSetting struct {
	setting                    capture.Setting
	flag, short, preset, usage string
	variable                   string
}

const envoyPortFlag = "envoy-port"

var textSettings = []textSetting{
	{setting: capture.OutboundPort, flag: envoyPortFlag, short: "p", preset: "15001", usage: "the proxy's port for outbound connections"},
	{setting: capture.InboundPort, flag: "inbound-capture-port", short: "z", preset: "15006", usage: "the proxy's port for inbound connections"},
	{setting: capture.TunnelPort, flag: "inbound-tunnel-port", short: "e", preset: "15008", usage: "the proxy's tunnel port, which is not redirected"},
	{setting: capture.ProxyUIDs, flag: "proxy-uid", short: "u", usage: "users whose connections are not captured (default: $ENVOY_USER or istio-proxy, else 1337)"},
	{setting: capture.ProxyGIDs, flag: "proxy-gid", short: "g", usage: "groups whose connections are not captured (default: as --proxy-uid)"},
	{setting: capture.InterceptionMode, flag: "istio-inbound-interception-mode", short: "m", preset: "REDIRECT", usage: "REDIRECT or TPROXY"},
	{setting: capture.InboundPorts, flag: "istio-inbound-ports", short: "b", usage: "inbound ports to capture, or *"},
	{setting: capture.ExcludeInboundPorts, flag: "istio-local-exclude-ports", short: "d", usage: "inbound ports to leave alone, with -b '*'"},
	{setting: capture.OutboundRanges, flag: "istio-service-cidr", short: "i", usage: "outbound address ranges to capture, or *"},
	{setting: capture.ExcludeOutboundRanges, flag: "istio-service-exclude-cidr", short: "x", usage: "outbound address ranges to leave alone"},
	{setting: capture.OutboundPorts, flag: "istio-outbound-ports", short: "q", usage: "outbound ports to capture as well as -i"},
	{setting: capture.ExcludeOutboundPorts, flag: "istio-local-outbound-ports-exclude", short: "o", usage: "outbound ports to leave alone"},
	{setting: capture.ExcludeInterfaces, flag: "istio-exclude-interfaces", short: "c", usage: "interfaces to leave alone; a final + matches any ending"},
	{setting: capture.VirtualInterfaces, flag: "kube-virt-interfaces", short: "k", usage: "interfaces whose inbound traffic is treated as outbound"},
	{setting: capture.TProxyMark, flag: "istio-inbound-tproxy-mark", short: "t", preset: "1337", usage: "the packet mark for TPROXY"},
	{setting: capture.TProxyTable, flag: "istio-inbound-tproxy-route-table", short: "r", preset: "133", usage: "the routing table for TPROXY"},
	{setting: capture.OwnerGroups, variable: "ISTIO_OUTBOUND_OWNER_GROUPS", preset: "*"},
	{setting: capture.ExcludeOwnerGroups, variable: "ISTIO_OUTBOUND_OWNER_GROUPS_EXCLUDE"},
	{setting: capture.Loopback, variable: "ISTIO_OUTBOUND_IPV4_LOOPBACK_CIDR", preset: "127.0.0.1/32"},
}

// proxyVariables are those that istiod passes from the proxy's metadata, by the flag that they also set.
var proxyVariables = map[string]string{
	"redirect-dns": "ISTIO_META_DNS_CAPTURE", "drop-invalid": "INVALID_DROP", "dual-stack": "ISTIO_DUAL_STACK",
}

// settingFlags turns flags and variables into a capture.Config.
type settingFlags struct {
	flags                                       *pflag.FlagSet
	redirectDNS, allDNS, dropInvalid, dualStack bool
	// sources names each text setting as the user gave it.
	sources map[capture.Setting]string
}

func addSettingFlags(flags *pflag.FlagSet) *settingFlags {
	s := &settingFlags{flags: flags, sources: map[capture.Setting]string{}}
	for _, t := range textSettings {
		if t.flag != "" {
			flags.StringP(t.flag, t.short, t.preset, t.usage)
		}
	}
	flags.BoolVar(&s.redirectDNS, "redirect-dns", false, "send DNS for the servers in /etc/resolv.conf to the proxy")
	flags.BoolVar(&s.allDNS, "capture-all-dns", false, "with --redirect-dns, do so for every server")
	flags.BoolVar(&s.dropInvalid, "drop-invalid", false, "drop packets that conntrack calls INVALID")
	flags.BoolVar(&s.dualStack, "dual-stack", false, "capture IPv6 as well as IPv4 in a pod that has both")
	return s
}

// readEnvironment fills every flag that the command line left out. The proxy's variables are read only
// to write rules: istio-validation gets them too, and must not fail a pod that the plugin accepted.
func (s *settingFlags) readEnvironment(lookup func(string) (string, bool), writesRules bool) error {
	for _, t := range textSettings {
		variable := cmp.Or(t.variable, envflag.Name(t.flag))
		s.sources[t.setting] = "variable " + variable
		if t.flag != "" && s.flags.Changed(t.flag) {
			s.sources[t.setting] = fmt.Sprintf("--%s (-%s)", t.flag, t.short)
		}
	}
	// ENVOY_PORT is what Kubernetes sets in every pod beside a Service named envoy.
	errs := []error{envflag.Apply(s.flags, lookup, envoyPortFlag)}
	for flag, variable := range proxyVariables {
		if writesRules {
			errs = append(errs, envflag.Fill(s.flags.Lookup(flag), variable, lookup))
		}
	}
	return errors.Join(errs...)
}

// config parses the settings. The error lists every bad one.
func (s *settingFlags) config(world World) (capture.Config, error) {
	c := capture.DefaultConfig()
	c.DropInvalid, c.DualStack = s.dropInvalid, s.dualStack
	var errs []error
	for _, t := range textSettings {
		text := t.preset
		if t.flag != "" {
			text = s.flags.Lookup(t.flag).Value.String()
		} else if value, ok := world.LookupEnv(t.variable); ok {
			text = value
		}
		if err := set(&c, t, text, world); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", s.sources[t.setting], err))
		}
	}
	if c.DNSServers.All = s.redirectDNS && s.allDNS; s.redirectDNS && !s.allDNS {
		var err error
		if c.DNSServers.Items, err = nameservers(world.ResolvConf); err != nil {
			errs = append(errs, fmt.Errorf("--redirect-dns: %w; add --capture-all-dns to do without that file", err))
		}
	}
	return c, errors.Join(errs...)
}

func set(c *capture.Config, t textSetting, text string, world World) (err error) {
	blank := strings.Trim(text, ", \t\r\n") == ""
	switch t.setting {
	case capture.ProxyUIDs:
		if blank {
			name, _ := world.LookupEnv("ENVOY_USER")
			if text, err = userID(cmp.Or(strings.TrimSpace(name), "istio-proxy")); err != nil {
				return nil //nolint:nilerr // with no such user, the default stands
			}
		}
		text, err = resolveNames(text, "user", userID)
	case capture.ProxyGIDs:
		if blank {
			c.ProxyGIDs = c.ProxyUIDs
			return nil
		}
		fallthrough
	case capture.OwnerGroups, capture.ExcludeOwnerGroups:
		text, err = resolveNames(text, "group", groupID)
	default:
		if blank {
			text = t.preset
		}
	}
	if err != nil {
		return err
	}
	return c.Set(t.setting, text)
}

func userID(name string) (string, error) {
	u, err := user.Lookup(name)
	if err != nil {
		return "", err
	}
	return u.Uid, nil
}

func groupID(name string) (string, error) {
	g, err := user.LookupGroup(name)
	if err != nil {
		return "", err
	}
	return g.Gid, nil
}

// resolveNames replaces the names in a list with their IDs.
func resolveNames(list, kind string, lookup func(string) (string, error)) (string, error) {
	var unknown error
	resolved := regexp.MustCompile(`[^,\s]+`).ReplaceAllStringFunc(list, func(item string) string {
		if _, err := strconv.ParseInt(item, 10, 64); err == nil || item == "*" {
			return item
		}
		id, err := lookup(item)
		if err != nil && unknown == nil {
			unknown = fmt.Errorf("%q is not an ID or a %s of this system; write it like 1337", item, kind)
		}
		return id
	})
	return resolved, unknown
}

func nameservers(path string) ([]netip.Addr, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var servers []netip.Addr
	for line := range strings.Lines(string(data)) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		words := strings.Fields(line)
		if len(words) < 2 || words[0] != "nameserver" {
			continue
		}
		// The resolver ignores a line that it cannot read, so no query goes there.
		if server, err := netip.ParseAddr(words[1]); err == nil {
			servers = append(servers, server.WithZone("").Unmap())
		}
	}
	return servers, nil
}
