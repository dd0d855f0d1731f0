// Package version holds the release that every binary, chart and image reports.
package version

// Version is the release's semantic version. The Makefile reads it from here.
const Version = "0.2.0"

// commit is set by the linker.
var commit string

// String is the version with the commit it was built from, where that is known.
func String() string {
	if commit == "" {
		return Version
	}
	return Version + "+" + commit
}
