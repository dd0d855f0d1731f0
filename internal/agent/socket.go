package agent

import (
	"context"
	"os"
	"path/filepath"
	"sync"

	"github.com/mesh-capture/istio-cni/internal/cni/agentapi"
)

// socket keeps the agent reachable in the run directory, even if something deletes the socket's file.
// Its methods must not be called concurrently.
type socket struct {
	runDir  string
	handler agentapi.Handler
	stop    context.CancelFunc
	served  sync.WaitGroup
}

// ensureListening listens, unless it does already and the socket's file is still there.
func (s *socket) ensureListening() error {
	if _, err := os.Lstat(filepath.Join(s.runDir, agentapi.SocketFile)); err == nil && s.stop != nil {
		return nil
	}
	s.close()
	listener, err := agentapi.Listen(s.runDir)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.served.Go(func() { agentapi.Serve(ctx, listener, s.handler) })
	return nil
}

func (s *socket) close() {
	if s.stop != nil {
		s.stop()
		s.served.Wait()
		s.stop = nil
	}
}
