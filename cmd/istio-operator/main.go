// Command istio-operator installs and manages the CNI from an IstioOperator resource, as a command line
// tool and as a controller.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/mesh-capture/istio-cni/internal/operator/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// After the first signal a second one kills, however far the clean-up has come.
	context.AfterFunc(ctx, stop)
	code := cli.Run(ctx, os.Args[1:], cli.Streams{In: os.Stdin, Out: os.Stdout, Err: os.Stderr, Getenv: os.Getenv})
	stop()
	os.Exit(code)
}
