package docs_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/iptablescmd"
	"github.com/mesh-capture/istio-cni/internal/testutil/testenv"
)

// checkedCommands are those whose output in the manual must be what they print. explain needs nothing but its
// files, so it is run here. The others need root or a cluster, so they are compared with goldenTranscripts.
var checkedCommands = []string{
	explainCommand, "istio-iptables inspect", "install-cni doctor", "kubectl istio-cni status", "kubectl istio-cni doctor", "make demo",
}

const (
	explainCommand = "istio-iptables explain"
	// noCommand is the command of a report of explain that is shown by itself. That must be one of explain's golden files.
	noCommand = "(a report of explain)"
)

// goldenTranscripts are held to real runs by TestTheOutputThatTheManualShows, in the package of each. To show
// another command in the manual, add it there.
var goldenTranscripts = []string{"internal/kubectlcmd/testdata/manual.txt", "test/demo/testdata/manual.txt"}

func TestTheManualShowsWhatTheCommandsPrint(t *testing.T) {
	root := testenv.RepoRoot(t)
	recorded := map[string][]string{}
	for _, path := range goldenTranscripts {
		for _, run := range shellExamples(textOfFile(t, filepath.Join(root, path))) {
			recorded[run.command] = append(recorded[run.command], run.output)
		}
	}

	recorded[noCommand] = explainGoldenFiles(t, root)

	neverShown := slices.Clone(checkedCommands)
	for _, page := range pagesOfTheManual(t, root) {
		text := textOfFile(t, filepath.Join(root, page))
		for _, example := range examplesOnPage(text) {
			isOf := func(command string) bool { return strings.HasPrefix(example.command, command) }
			if example.output == "" || example.command != noCommand && !slices.ContainsFunc(checkedCommands, isOf) {
				continue
			}
			neverShown = slices.DeleteFunc(neverShown, isOf)
			t.Run(page+" "+example.command, func(t *testing.T) {
				printed := recorded[example.command]
				if isOf(explainCommand) {
					printed = []string{runExplain(t, root, text, example.command)}
				}
				if len(printed) == 0 {
					t.Fatalf("%s shows output of %q, which none of %v has", page, example.command, goldenTranscripts)
				}
				if !slices.ContainsFunc(printed, example.shows) {
					t.Errorf("%s shows:\n$ %s\n%s\nbut the command prints:\n%s", page, example.command, example.output, strings.Join(printed, "\nor:\n"))
				}
			})
		}
	}
	if len(neverShown) > 0 {
		t.Errorf("the manual shows no output of %q", neverShown)
	}
}

func TestAnExampleMayOnlyLeaveOutWhatItMarks(t *testing.T) {
	const printed = "first, in DURATION.\n  second  \n\nthird\n"
	for page, want := range map[string]bool{
		"```console\n$ run\nfirst, in 4.1ms.\n  second\n\nthird\n```\nProse.\n":    true,
		"Prose.\n\n    $ run\n    first, in 2s.\n      ...\n    third\n\nProse.\n": true,
		"```console\n$ run\n...\nthird\n$ other\nfourth\n```\n":                    true,
		"```console\n$ run\nfirst, in 4.1ms.\n\nthird\n```\n":                      false,
		"```console\n$ run\nfirst, in 4.1ms.\n  second\n```\n":                     false,
		"```console\n$ run\n...\nsecond\n...\n```\n":                               false,
		"```console\n$ run\n...\nthird\nfourth\n```\n":                             false,
	} {
		examples := examplesOnPage(page)
		if len(examples) == 0 || examples[0].command != "run" || examples[0].shows(printed) != want {
			t.Errorf("want %v for %+v, of:\n%s", want, examples, page)
		}
	}
}

// shellExample is a line that starts with "$ ", and the lines up to the next such line.
type shellExample struct{ command, output string }

var (
	fencedBlock   = regexp.MustCompile("(?ms)^( *)```\\w*\n(.*?)^ *```$")
	indentedBlock = regexp.MustCompile(`(?m)^( {4,})(\S.*\n(?:\n* {4}.*\n)*)`)
	explainReport = regexp.MustCompile(`^\w+ \S+: (captured|skipped|refused)\b`)
	// savedFile is a block of YAML whose first line names the file that the reader is to save it as.
	savedFile = regexp.MustCompile("(?ms)^```yaml\n# ([\\w-]+\\.yaml)\n(.*?)^```$")
	// measuredTime differs from run to run, so the golden files have DURATION in its place.
	measuredTime = regexp.MustCompile(` in [0-9.]+(µ|m)?s\b`)
	// padding lines columns up, so it depends on rows that an example may leave out.
	padding        = regexp.MustCompile(`(\S)  +`)
	trailingSpaces = regexp.MustCompile(`(?m) +$`)
)

func examplesOnPage(page string) (examples []shellExample) {
	blocks := fencedBlock.FindAllStringSubmatch(page, -1)
	blocks = append(blocks, indentedBlock.FindAllStringSubmatch(fencedBlock.ReplaceAllString(page, "fenced"), -1)...)
	for _, block := range blocks {
		indent := block[1]
		text := strings.ReplaceAll("\n"+block[2], "\n"+indent, "\n")[1:]
		if explainReport.MatchString(text) {
			text = "$ " + noCommand + "\n" + text
		}
		examples = append(examples, shellExamples(text)...)
	}
	return examples
}

func shellExamples(text string) (examples []shellExample) {
	for _, part := range strings.Split("\n"+text, "\n$ ")[1:] {
		command, output, _ := strings.Cut(strings.ReplaceAll(part, "\\\n", ""), "\n")
		examples = append(examples, shellExample{strings.Join(strings.Fields(command), " "), strings.TrimRight(output, "\n")})
	}
	return examples
}

// shows reports whether the example has all that was printed. A line of "..." stands for one or more lines.
func (e shellExample) shows(printed string) bool {
	normalize := func(text string) string {
		text = trailingSpaces.ReplaceAllString(strings.TrimRight(text, "\n"), "")
		return measuredTime.ReplaceAllString(padding.ReplaceAllString(text, "$1  "), " in DURATION")
	}
	lines := strings.Split(normalize(e.output), "\n")
	for i, line := range lines {
		lines[i] = regexp.QuoteMeta(line)
		if strings.TrimSpace(line) == "..." {
			lines[i] = ".+"
		}
	}
	return regexp.MustCompile("(?s)^" + strings.Join(lines, "\n") + "$").MatchString(normalize(printed))
}

// runExplain runs the command as a reader would: in a checkout, with files of the reader's own, and after saving
// those that the page gives.
func runExplain(t *testing.T, root, page, command string) string {
	t.Helper()
	t.Chdir(t.TempDir())
	if err := os.Symlink(filepath.Join(root, "deployments"), "deployments"); err != nil {
		t.Fatal(err)
	}
	if err := os.CopyFS(".", os.DirFS(filepath.Join(root, "test/docs/testdata/reader"))); err != nil {
		t.Fatal(err)
	}
	for _, file := range savedFile.FindAllStringSubmatch(page, -1) {
		if err := os.WriteFile(file[1], []byte(file[2]), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	var out strings.Builder
	noVariables := func(string) (string, bool) { return "", false }
	iptablescmd.Run(t.Context(), strings.Fields(command)[1:], iptablescmd.World{LookupEnv: noVariables, Stdin: strings.NewReader(""), Stdout: &out, Stderr: &out})
	return out.String()
}

func explainGoldenFiles(t *testing.T, root string) (reports []string) {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(root, "internal/iptablescmd/testdata/explain*.txt"))
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range paths {
		reports = append(reports, textOfFile(t, path))
	}
	return reports
}

func pagesOfTheManual(t *testing.T, root string) []string {
	t.Helper()
	pages := []string{"README.md"}
	err := fs.WalkDir(os.DirFS(root), "docs", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, ".md") {
			pages = append(pages, path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return pages
}

func textOfFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}
