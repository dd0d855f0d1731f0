package agent

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
)

func untilStopped(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func TestAFailedPartStopsTheOthersAndAFinishedOneDoesNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broken := errors.New("broken")
		finishes := partFunc(func(context.Context) error { return nil })
		failsLater := partFunc(func(ctx context.Context) error {
			synctest.Wait()
			if ctx.Err() != nil {
				t.Error("a part that finished stopped the others")
			}
			return broken
		})
		if err := runSupported(t.Context(), untilStopped, finishes, failsLater, partFunc(untilStopped)); !errors.Is(err, broken) {
			t.Errorf("got %v, want the part's error", err)
		}
	})
}

func TestSupportingPartsOutliveTheSignal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, signal := context.WithCancel(t.Context())
		stopped := make(chan struct{})
		supporting := partFunc(func(ctx context.Context) error {
			defer close(stopped)
			return untilStopped(ctx)
		})
		err := runSupported(ctx, func(context.Context) error {
			signal()
			synctest.Wait()
			select {
			case <-stopped:
				return errors.New("the supporting part stopped before main had returned")
			default:
				return nil
			}
		}, supporting)
		if err != nil {
			t.Error(err)
		}
		<-stopped
	})
}
