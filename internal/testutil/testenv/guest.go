package testenv

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// guestMark is on the guest kernel's command line. No variable could make a test take the machine for a guest.
const guestMark = "istio-cni-test-guest"

// Guest is Debian's kernel, freshly booted under QEMU by hack/guest. Nothing that a test does to it lasts.
type Guest struct{ t *testing.T }

// InGuest runs the rest of a test in a Guest. It boots one with these kernel arguments and starts this same
// test there, which must have been built with CGO_ENABLED=0. Only that second run calls body.
func InGuest(t *testing.T, kernelArguments string, body func(Guest)) {
	t.Helper()
	if line, _ := os.ReadFile("/proc/cmdline"); slices.Contains(strings.Fields(string(line)), guestMark) {
		body(Guest{t})
		return
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.Command(filepath.Join(RepoRoot(t), "hack", "guest"), "run", guestMark+" "+kernelArguments,
		"env", "CI=true", self, "-test.v", "-test.run", pattern)
	// Each folder on PATH is slow to search from the guest.
	cmd.Env = append(os.Environ(), "PATH=/usr/sbin:/usr/bin:/sbin:/bin")
	var output bytes.Buffer
	cmd.Stdout = io.MultiWriter(&output, t.Output())
	cmd.Stderr = cmd.Stdout
	if err := cmd.Run(); err != nil || !strings.Contains(output.String(), "--- PASS: "+t.Name()+" ") {
		t.Fatalf("the test did not pass in the guest: %v", err)
	}
}

// RemoveModules takes away the kernel's modules whose names match the patterns, and returns a function that puts them back.
func (g Guest) RemoveModules(patterns ...string) (restore func()) {
	g.t.Helper()
	var files []string
	for _, pattern := range patterns {
		// Netfilter's modules are in net/netfilter, net/ipv4/netfilter and net/ipv6/netfilter.
		common, _ := filepath.Glob("/lib/modules/*/kernel/net/netfilter/" + pattern + ".ko*")
		byFamily, _ := filepath.Glob("/lib/modules/*/kernel/net/ipv?/netfilter/" + pattern + ".ko*")
		if len(common)+len(byFamily) == 0 {
			g.t.Fatalf("no module matches %s", pattern)
		}
		files = slices.Concat(files, common, byFamily)
	}
	for _, file := range files {
		g.must(os.Rename(file, file+".removed"))
	}
	return func() {
		for _, file := range files {
			g.must(os.Rename(file+".removed", file))
		}
	}
}

// WatchModprobe returns a function that lists the modules that were asked for since it was last called,
// whether by the kernel or by iptables.
func (g Guest) WatchModprobe() (requests func() []string) {
	g.t.Helper()
	const script, log = "/run/modprobe", "/run/modprobe.log"
	const executable fs.FileMode = 0o700
	g.must(os.WriteFile(script, []byte("#!/bin/sh\necho \"$*\" >>"+log+"\nexec /sbin/modprobe \"$@\"\n"), executable))
	g.must(os.WriteFile(log, nil, 0o600))
	g.must(os.WriteFile("/proc/sys/kernel/modprobe", []byte(script), 0))
	return func() []string {
		text, err := os.ReadFile(log)
		g.must(err)
		g.must(os.Truncate(log, 0))
		return slices.DeleteFunc(strings.Fields(string(text)), func(word string) bool { return strings.HasPrefix(word, "-") })
	}
}

func (g Guest) must(err error) {
	g.t.Helper()
	if err != nil {
		g.t.Fatal(err)
	}
}
