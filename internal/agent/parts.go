package agent

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
)

// part is one of the agent's long-running jobs. Run returns nil once ctx ends, or sooner if the part has
// nothing more to do. An error stops the other parts of its list, so a part retries whatever may pass.
type part interface {
	Run(ctx context.Context) error
}

// partFunc makes a part of a function.
type partFunc func(ctx context.Context) error

func (f partFunc) Run(ctx context.Context) error { return f(ctx) }

// runParts runs parts side by side until all have returned, and returns the first error.
func runParts(ctx context.Context, parts ...part) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, p := range parts {
		group.Go(func() error { return p.Run(ctx) })
	}
	return group.Wait()
}

// runSupported runs main until it returns, beside parts that support it. Those do not stop with ctx but
// only once main has returned, so main can still use them while it shuts down. If one fails, main is stopped,
// with that error as its context's cause.
func runSupported(ctx context.Context, main partFunc, supporting ...part) error {
	mainCtx, stopMain := context.WithCancelCause(ctx)
	defer stopMain(nil)
	supportCtx, stopSupport := context.WithCancel(context.WithoutCancel(ctx))
	supportErr := make(chan error, 1)
	go func() {
		err := runParts(supportCtx, supporting...)
		if err != nil {
			stopMain(err)
		}
		supportErr <- err
	}()
	err := main(mainCtx)
	stopSupport()
	return errors.Join(err, <-supportErr)
}
