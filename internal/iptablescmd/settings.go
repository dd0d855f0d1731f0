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
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/pkg/capture"
)

// settingFlags turns flags and variables into a capture.Config, as sidecar.Declarations describes them.
type settingFlags struct {
	flags  *pflag.FlagSet
	allDNS bool
	// sources names each setting as the user gave it, for errors.
	sources map[capture.Setting]string
}

func addSettingFlags(flags *pflag.FlagSet) *settingFlags {
	s := &settingFlags{flags: flags, sources: map[capture.Setting]string{}}
	for _, d := range sidecar.Declarations {
		switch {
		case d.Flag == "":
		case d.On != "":
			flags.BoolP(d.Flag, d.Shorthand, false, d.Usage)
		default:
			flags.StringP(d.Flag, d.Shorthand, d.Default, d.Usage)
		}
	}
	flags.BoolVar(&s.allDNS, "capture-all-dns", false, "with --redirect-dns, capture DNS for every server")
	return s
}

// isOn reports whether a switch was turned on.
func (s *settingFlags) isOn(setting capture.Setting) bool {
	on, _ := s.flags.GetBool(sidecar.Declared(setting).Flag) // what is not a switch is off
	return on
}

// readEnvironment fills every flag that the command line left out. The proxy's variables are read only
// to write rules: istio-validation gets them too, and must not fail a pod that the plugin accepted.
func (s *settingFlags) readEnvironment(lookup func(string) (string, bool), writesRules bool) error {
	for _, d := range sidecar.Declarations {
		s.sources[d.Setting] = "variable " + cmp.Or(d.Variable, envflag.Name(d.Flag))
		if s.flags.Changed(d.Flag) {
			s.sources[d.Setting] = "--" + d.Flag
			if d.Shorthand != "" {
				s.sources[d.Setting] += " (-" + d.Shorthand + ")"
			}
		}
	}
	// --envoy-port has no variable, because Kubernetes sets ENVOY_PORT in every pod beside a Service named envoy.
	errs := []error{envflag.Apply(s.flags, lookup, sidecar.Declared(capture.OutboundPort).Flag)}
	for _, d := range sidecar.Declarations {
		if writesRules && d.ProxyVariable != "" {
			errs = append(errs, envflag.Fill(s.flags.Lookup(d.Flag), d.ProxyVariable, lookup))
		}
	}
	return errors.Join(errs...)
}

// config parses the settings. The error lists every bad one.
func (s *settingFlags) config(world World) (capture.Config, error) {
	c := capture.DefaultConfig()
	var errs []error
	for _, d := range sidecar.Declarations {
		text := d.Default
		switch {
		case d.On != "" && !s.isOn(d.Setting):
			continue
		case d.On != "":
			text = d.On
		case d.Flag != "":
			text = s.flags.Lookup(d.Flag).Value.String()
		default:
			if value, ok := world.LookupEnv(d.Variable); ok {
				text = value
			}
		}
		if err := set(&c, d, text, world); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", s.sources[d.Setting], err))
		}
	}
	// Unlike the plugin, this program runs in the pod, and so can see which servers the pod asks.
	if s.isOn(capture.DNSCapture) && !s.allDNS {
		servers, err := nameservers(world.ResolvConf)
		c.DNSServers = capture.Selection[netip.Addr]{Items: servers}
		if err != nil {
			errs = append(errs, remedy.Wrap(fmt.Errorf("--redirect-dns: %w", err), "add --capture-all-dns to do without that file"))
		}
	}
	return c, errors.Join(errs...)
}

// set gives a setting its text, after filling in a blank and turning user and group names into IDs.
func set(c *capture.Config, d sidecar.Declaration, text string, world World) (err error) {
	blank := strings.Trim(text, ", \t\r\n") == ""
	switch d.Setting {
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
			text = d.Default
		}
	}
	if err != nil {
		return err
	}
	return c.Set(d.Setting, text)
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
			unknown = remedy.Wrap(fmt.Errorf("%q is not an ID or a %s of this system", item, kind), "write it like 1337")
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
