package docs_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/mesh-capture/istio-cni/internal/agent"
	"github.com/mesh-capture/istio-cni/internal/envflag"
	"github.com/mesh-capture/istio-cni/internal/iptablescmd"
	"github.com/mesh-capture/istio-cni/internal/kubectlcmd"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
	"github.com/mesh-capture/istio-cni/internal/operator/cli"
)

// commandLine is a program's own tree of commands, with its hidden flags. The plugin has none: it takes no flag.
type commandLine struct {
	page string
	root *cobra.Command
	// variables returns those that set one of the root command's flags, in a program where any does.
	variables func(*pflag.Flag) []string
}

func commandLines(t *testing.T) []commandLine {
	t.Helper()
	noVariable := func(string) (string, bool) { return "", false }
	programs := []commandLine{
		{"install-cni.md", agent.Command(noVariable), variableOfFlag},
		{"istio-iptables.md", iptablescmd.Command(iptablescmd.World{LookupEnv: noVariable}), variablesOfIptablesFlag},
		{"kubectl.md", kubectlcmd.Command(genericiooptions.NewTestIOStreamsDiscard()), nil},
		{"istio-operator.md", cli.Command(t.Context(), cli.Streams{Getenv: func(string) string { return "" }}), nil},
	}
	for _, p := range programs { // cobra adds these only as it runs
		p.root.InitDefaultHelpCmd()
		p.root.InitDefaultCompletionCmd()
		p.root.InitDefaultVersionFlag()
	}
	return programs
}

func variableOfFlag(flag *pflag.Flag) []string {
	if !envflag.HasVariable(flag) {
		return nil
	}
	return []string{envflag.Name(flag.Name)}
}

func variablesOfIptablesFlag(flag *pflag.Flag) []string {
	for _, d := range sidecar.Declarations {
		switch {
		case d.Flag != flag.Name:
		case d.FlagOnly:
			return nil
		case d.ProxyVariable != "":
			return append(variableOfFlag(flag), d.ProxyVariable)
		}
	}
	return variableOfFlag(flag)
}

// walkCommands visits each command with its path below the program, such as "manifest generate".
func walkCommands(cmd *cobra.Command, path string, visit func(cmd *cobra.Command, path string)) {
	visit(cmd, path)
	for _, sub := range cmd.Commands() {
		walkCommands(sub, strings.TrimSpace(path+" "+sub.Name()), visit)
	}
}

// commands is every command and alias. One that only holds others needs no row.
func (p commandLine) commands() subject {
	actual := inventory{}
	walkCommands(p.root, "", func(cmd *cobra.Command, path string) {
		if cmd.HasSubCommands() {
			return
		}
		for _, name := range append([]string{cmd.Name()}, cmd.Aliases...) {
			actual[strings.TrimSuffix(path, cmd.Name())+name] = thing{}
		}
	})
	return subject{page: p.page, kind: "Command", actual: actual, names: func(row tableRow) (names []string) {
		for _, usage := range row.names() {
			// Arguments are written in capitals or in brackets.
			if end := strings.IndexFunc(usage, func(r rune) bool { return r == '[' || 'A' <= r && r <= 'Z' }); end >= 0 {
				usage = usage[:end]
			}
			names = append(names, strings.TrimSpace(usage))
		}
		return names
	}}
}

// flags is every flag but --help, under the command that declares it, like "istio-iptables explain -f --filename".
func (p commandLine) flags() subject {
	actual := inventory{}
	walkCommands(p.root, "", func(cmd *cobra.Command, path string) {
		cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			known := thing{checkDefault: flagDefault(flag)}
			if path == "" && p.variables != nil {
				known.columns = map[string][]string{"Variable": p.variables(flag)}
			}
			short := ""
			if flag.Shorthand != "" {
				short = "-" + flag.Shorthand
			}
			actual[p.flagName(path, short, "--"+flag.Name)] = known
		})
	})
	return subject{page: p.page, kind: "Flag", actual: actual, names: p.flagsOfRow}
}

func (p commandLine) flagName(path, short, long string) string {
	return strings.Join(strings.Fields(p.root.DisplayName()+" "+path+" "+short+" "+long), " ")
}

// flagsOfRow reads a cell like "`-f`, `--filename FILE`", in which a short name stands before its long one.
func (p commandLine) flagsOfRow(row tableRow) (names []string) {
	for _, path := range commandsOfTable(row) {
		short := ""
		for _, usage := range row.names() {
			name, _, _ := strings.Cut(usage, " ")
			if strings.HasPrefix(name, "--") {
				names, short = append(names, p.flagName(path, short, name)), ""
			} else {
				short += name
			}
		}
		if short != "" {
			names = append(names, p.flagName(path, short, ""))
		}
	}
	return names
}

// commandsOfTable returns the commands that a table of flags is for: those in a caption like "Flags of `a` and `b`:",
// or else those in the nearest heading that starts with one, or else the program itself.
func commandsOfTable(row tableRow) []string {
	if strings.HasPrefix(row.caption.text, "Flags of ") {
		return row.caption.code
	}
	for _, heading := range slices.Backward(row.headings) {
		if heading.lead != "" {
			return heading.code
		}
	}
	return []string{""}
}

// flagDefault lets a page describe in words a default that is empty, or that depends on the user's home directory.
func flagDefault(flag *pflag.Flag) func(string) error {
	actual := flag.DefValue
	if _, isList := flag.Value.(pflag.SliceValue); isList {
		actual = strings.Trim(actual, "[]")
	}
	inWords := slices.Contains([]string{"", "0", "0s", "false"}, actual) || flag.Name == "cache-dir"
	return func(documented string) error {
		if documented == actual || documented == "" && inWords {
			return nil
		}
		return wrongDefault(documented, actual)
	}
}
