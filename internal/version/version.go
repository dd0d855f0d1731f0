// Package version holds the release that every binary, chart and image reports.
package version

import (
	"runtime/debug"
	"strings"
)

// Version is the release's semantic version. The Makefile reads it from here.
const Version = "0.2.0"

// commit is set by the linker.
var commit string

// String is the version with the commit it was built from, where that is known.
func String() string {
	from := commit
	if from == "" {
		if info, ok := debug.ReadBuildInfo(); ok {
			from = installedCommit(info.Main)
		}
	}
	if from == "" {
		return Version
	}
	return Version + "+" + from
}

// installedCommit is the commit that `go install` fetched, unless that was a tag. Go names any other commit by
// a pseudo-version, such as v0.2.1-0.20260102150405-0a1b2c3d4e5f. Only a module that was fetched has a sum.
func installedCommit(module debug.Module) string {
	const inPseudoVersion, short = 12, 7
	parts := strings.Split(module.Version, "-")
	if hash := parts[len(parts)-1]; module.Sum != "" && len(parts) >= 3 && len(hash) == inPseudoVersion {
		return hash[:short]
	}
	return ""
}
