// Command istio-iptables writes a pod's capture rules as istio-init, proves them as istio-validation,
// and explains them.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/mesh-capture/istio-cni/internal/iptablescmd"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	code := iptablescmd.Run(ctx, os.Args[1:], iptablescmd.World{
		LookupEnv: os.LookupEnv, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, ResolvConf: "/etc/resolv.conf",
	})
	stop()
	os.Exit(code)
}
