package envflag

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func apply(t *testing.T, env map[string]string, args ...string) (*pflag.FlagSet, error) {
	t.Helper()
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.String("conf-name", "default", "")
	flags.String("envoy-port", "15001", "")
	flags.String("log_target", "stdout", "")
	flags.Bool("chained", true, "")
	if err := flags.Parse(args); err != nil {
		t.Fatal(err)
	}
	return flags, Apply(flags, func(key string) (string, bool) { v, ok := env[key]; return v, ok }, "envoy-port")
}

func TestPrecedence(t *testing.T) {
	for _, tc := range []struct{ name, variable, value, arg, flag, want string }{
		{"a variable beats the default", "CONF_NAME", "env", "", "conf-name", "env"},
		{"a flag beats the variable", "CONF_NAME", "env", "--conf-name=flag", "conf-name", "flag"},
		{"an empty string is set", "CONF_NAME", "", "", "conf-name", ""},
		{"an empty bool is not", "CHAINED", "", "", "chained", "true"},
		{"a line ending is dropped", "CHAINED", "false\r\n", "", "chained", "false"},
		{"log flags have none", "LOG_TARGET", "x", "", "log_target", "stdout"},
		{"nor have exceptions", "ENVOY_PORT", "tcp://192.0.2.1:80", "", "envoy-port", "15001"},
	} {
		flags, err := apply(t, map[string]string{tc.variable: tc.value}, strings.Fields(tc.arg)...)
		if got := flags.Lookup(tc.flag).Value.String(); err != nil || got != tc.want {
			t.Errorf("%s: got %q, %v; want %q", tc.name, got, err, tc.want)
		}
	}
}

func TestABadValueNamesItsVariable(t *testing.T) {
	_, err := apply(t, map[string]string{"CHAINED": "yes"})
	if want := `variable CHAINED: "yes" is not a valid bool; write it like true or false`; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}
