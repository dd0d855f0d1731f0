package dataplane

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// routeProtocol marks our policy rules and routes, so that they can be removed with no settings.
// Running pods carry it, so it never changes. It is not one of those in /etc/iproute2/rt_protos.
const routeProtocol = 73

const loopbackIndex = 1

var addressFamilies = map[capture.Family]int{capture.IPv4: unix.AF_INET, capture.IPv6: unix.AF_INET6}

// passthrough6 is where the proxy calls the application from. IPv4 needs none, as all of 127/8 is local.
func passthrough6() *netlink.Addr {
	return &netlink.Addr{IPNet: netlink.NewIPNet(capture.IPv6.Passthrough().AsSlice()), Flags: unix.IFA_F_NODAD}
}

func loopback() netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex, Name: "lo"}}
}

func localRoute(family capture.Family, table int) *netlink.Route {
	bits := family.Localhost().BitLen()
	return &netlink.Route{
		Dst: &net.IPNet{IP: make(net.IP, bits/8), Mask: net.CIDRMask(0, bits)}, LinkIndex: loopbackIndex,
		Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, Table: table, Protocol: routeProtocol,
	}
}

// routing is one family's policy rules, and its routes that deliver everything to the pod itself.
type routing struct {
	rules  []netlink.Rule
	routes []netlink.Route
}

func listRouting(family capture.Family) (routing, error) {
	af := addressFamilies[family]
	rules, err := dump(func() ([]netlink.Rule, error) { return netlink.RuleList(af) })
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) { // no IPv6, or no policy routing
		return routing{}, nil
	} else if err != nil {
		return routing{}, fmt.Errorf("list the %v policy rules: %w", family, err)
	}
	routes, err := dump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(af, &netlink.Route{Type: unix.RTN_LOCAL}, netlink.RT_FILTER_TYPE|netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return routing{}, fmt.Errorf("list the %v routes: %w", family, err)
	}
	// A kernel without the family answers with every family's.
	return routing{
		slices.DeleteFunc(rules, func(r netlink.Rule) bool { return r.Family != af }),
		slices.DeleteFunc(routes, func(r netlink.Route) bool {
			return r.Family != af || r.LinkIndex != loopbackIndex || r.Dst != nil && !r.Dst.IP.IsUnspecified()
		}),
	}, nil
}

func isRuleOf(c capture.Config) func(netlink.Rule) bool {
	return func(r netlink.Rule) bool { return r.Mark == c.TProxyMark && r.Table == int(c.TProxyTable) }
}

func isRouteOf(c capture.Config) func(netlink.Route) bool {
	return func(r netlink.Route) bool { return r.Table == int(c.TProxyTable) }
}

// gap is something that the rules rely on and the namespace lacks.
type gap struct {
	name string
	fill func() error
}

func gaps(c capture.Config, families []capture.Family) ([]gap, error) {
	var found []gap
	if slices.Contains(families, capture.IPv6) {
		addrs, err := listAddrs()
		if err != nil {
			return nil, err
		}
		if !slices.Contains(addrs, capture.IPv6.Passthrough()) {
			found = append(found, gap{"the address ::6 on lo", func() error { return netlink.AddrAdd(loopback(), passthrough6()) }})
		}
	}
	if !c.NeedsRoutes() {
		return found, nil
	}
	for _, family := range families {
		live, err := listRouting(family)
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(live.routes, isRouteOf(c)) {
			found = append(found, gap{fmt.Sprintf("the %v route to lo in table %d", family, c.TProxyTable), func() error {
				// A runtime may bring lo up only after the plugins have run.
				return errors.Join(netlink.LinkSetUp(loopback()), netlink.RouteAdd(localRoute(family, int(c.TProxyTable))))
			}})
		}
		if !slices.ContainsFunc(live.rules, isRuleOf(c)) {
			rule := netlink.NewRule()
			rule.Family, rule.Mark, rule.Table, rule.Protocol = addressFamilies[family], c.TProxyMark, int(c.TProxyTable), routeProtocol
			found = append(found, gap{fmt.Sprintf("the %v policy rule from mark %d to table %d", family, c.TProxyMark, c.TProxyTable),
				func() error { return netlink.RuleAdd(rule) }})
		}
	}
	return found, nil
}

func addRoutes(c capture.Config, families []capture.Family) (changed bool, err error) {
	missing, err := gaps(c, families)
	for _, g := range missing {
		if err := g.fill(); err != nil {
			return true, fmt.Errorf("add %s: %w", g.name, err)
		}
	}
	return len(missing) > 0, err
}

func checkRoutes(c capture.Config, families []capture.Family) error {
	missing, err := gaps(c, families)
	if len(missing) > 0 {
		return fmt.Errorf("%s is missing", missing[0].name)
	}
	return err
}

// ErrOtherRoutes means that the pod has TPROXY routes from other settings.
var ErrOtherRoutes = errors.New("the live TPROXY routes are not the wanted ones")

func checkNoOtherRoutes(c capture.Config, families []capture.Family) error {
	for _, family := range families {
		live, err := listRouting(family)
		if err != nil {
			return err
		}
		for _, rule := range live.rules {
			if rule.Protocol == routeProtocol && (!c.NeedsRoutes() || !isRuleOf(c)(rule)) {
				return fmt.Errorf("%w: mark %d leads to table %d", ErrOtherRoutes, rule.Mark, rule.Table)
			}
		}
	}
	return nil
}

func dropRoutes(c capture.Config) error {
	_, err := pruneRoutes(c, nil)
	return err
}

// pruneRoutes removes what is ours, but for what the Config needs in the families to keep. Istio's
// carry no protocol, and are known by having the Config's mark and table.
func pruneRoutes(c capture.Config, keep []capture.Family) (changed bool, err error) {
	var errs []error
	removed := func(what string, err error) {
		if changed = true; err != nil {
			errs = append(errs, fmt.Errorf("remove %s: %w", what, err))
		}
	}
	for family := range addressFamilies {
		live, err := listRouting(family)
		if err != nil {
			return changed, err
		}
		needed := c.NeedsRoutes() && slices.Contains(keep, family)
		pair := slices.ContainsFunc(live.rules, isRuleOf(c)) && slices.ContainsFunc(live.routes, isRouteOf(c))
		for _, rule := range live.rules {
			if match := isRuleOf(c)(rule); (rule.Protocol == routeProtocol || pair && match) && (!needed || !match) {
				removed("a policy rule", netlink.RuleDel(&rule))
			}
		}
		for _, route := range live.routes {
			if match := isRouteOf(c)(route); (route.Protocol == routeProtocol || pair && match) && (!needed || !match) {
				stale := localRoute(family, route.Table)
				stale.Protocol = route.Protocol
				removed("a route", netlink.RouteDel(stale))
			}
		}
	}
	addrs, err := listAddrs()
	if slices.Contains(addrs, capture.IPv6.Passthrough()) && !slices.Contains(keep, capture.IPv6) {
		removed("::6 from lo", netlink.AddrDel(loopback(), passthrough6()))
	}
	return changed, errors.Join(append(errs, err)...)
}
