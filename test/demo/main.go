// Command demo creates one pod's network with a real CNI chain, in namespaces that end with it, and
// shows where the pod's connections go. `make demo` builds and runs it.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
)

func main() {
	plugins := flag.String("plugins", "", "the folders that hold ptp, host-local and istio-cni, separated as in PATH")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, flag.Arg(0), filepath.SplitList(*plugins), os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}
