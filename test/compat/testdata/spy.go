// This file is added to a program's main package as it is built; see spy_test.go. It lets the tests ask
// a program two things that it would not tell a user: all of its flags, the hidden ones included, and
// which variables it looks up. Otherwise the program runs as it always does.
package main

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	_ "unsafe" // for go:linkname

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// spyBeforeExecute is called by cobra with the root command, before it parses the command line.
//
//go:linkname spyBeforeExecute github.com/spf13/cobra.preExecHookFn
var spyBeforeExecute func(*cobra.Command)

// spySetLogger installs the hook through which `go test` learns which variables a test has read.
//
//go:linkname spySetLogger internal/testlog.SetLogger
func spySetLogger(interface {
	Getenv(string)
	Stat(string)
	Open(string)
	Chdir(string)
})

func init() {
	if os.Getenv("SPY_DESCRIBE") != "" {
		spyBeforeExecute = func(root *cobra.Command) {
			root.InitDefaultHelpCmd()
			root.InitDefaultCompletionCmd()
			spyDescribe(root, root.Name())
			os.Exit(0)
		}
		return
	}
	file, err := os.OpenFile(os.Getenv("SPY_LOG"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		panic(err)
	}
	build, _ := debug.ReadBuildInfo()
	log := spyLog{file: file, module: build.Main.Path}
	spySetLogger(log)
	spyBeforeExecute = func(root *cobra.Command) {
		cobra.OnFinalize(func() { log.recordFlags(root) })
	}
}

// spyDescribe prints one line for each thing that a user's script could depend on.
func spyDescribe(cmd *cobra.Command, path string) {
	fmt.Printf("the command %q\n", path)
	cmd.InitDefaultHelpFlag()
	cmd.InitDefaultVersionFlag()
	describe := func(f *pflag.Flag) {
		flag := fmt.Sprintf("the flag --%s of %q", f.Name, path)
		fmt.Printf("%s with the default %q\n", flag, f.DefValue)
		if f.Shorthand != "" {
			fmt.Printf("%s as -%s\n", flag, f.Shorthand)
		}
		if f.NoOptDefVal == "" {
			fmt.Printf("%s with its value in the next argument\n", flag)
		} else {
			fmt.Printf("%s with no value, meaning %q\n", flag, f.NoOptDefVal)
		}
		if _, isList := f.Value.(pflag.SliceValue); isList {
			fmt.Printf("%s repeated, as a %s\n", flag, f.Value.Type())
		}
	}
	cmd.LocalFlags().VisitAll(describe)
	cmd.InheritedFlags().VisitAll(describe)
	for _, sub := range cmd.Commands() {
		for _, name := range append([]string{sub.Name()}, sub.Aliases...) {
			spyDescribe(sub, path+" "+name)
		}
	}
}

type spyLog struct {
	file   *os.File
	module string
}

// Getenv records a lookup, and whether the project's own code made it or a library did.
func (l spyLog) Getenv(name string) {
	callers := make([]uintptr, 16)
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers)])
	frame, more := frames.Next()
	for more && spyHasPrefix(frame.Function, "main.spyLog.", "main.(*spyLog).", "internal/testlog.", "os.") {
		frame, more = frames.Next()
	}
	if spyHasPrefix(frame.Function, "main.", l.module+"/") {
		fmt.Fprintln(l.file, "own", name)
	} else {
		fmt.Fprintln(l.file, "library", name)
	}
}

func (spyLog) Stat(string)  {}
func (spyLog) Open(string)  {}
func (spyLog) Chdir(string) {}

// recordFlags records the flags that were set, whether by an argument or by a variable.
func (l spyLog) recordFlags(cmd *cobra.Command) {
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		if f.Changed {
			fmt.Fprintf(l.file, "flag --%s=%q\n", f.Name, f.Value)
		}
	})
	for _, sub := range cmd.Commands() {
		l.recordFlags(sub)
	}
}

func spyHasPrefix(text string, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if strings.HasPrefix(text, prefix) {
			return true
		}
	}
	return false
}
