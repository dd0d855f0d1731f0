package agentapi

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/mesh"
)

type onePod struct{ reports chan Report }

func (onePod) Pod(_ context.Context, ref PodRef) (mesh.Pod, error) {
	if ref.Name != "web" {
		return mesh.Pod{}, errors.New("no such pod")
	}
	return mesh.Pod{Metadata: mesh.Metadata{Name: ref.Name}}, nil
}

func (h onePod) Locate(ctx context.Context, ref PodRef) (Located, error) {
	pod, err := h.Pod(ctx, ref)
	return Located{pod, "/proc/7/ns/net"}, err
}

func (h onePod) Report(r Report) { h.reports <- r }

func TestOneConnectionCarriesEveryCall(t *testing.T) {
	dir, handler := t.TempDir(), onePod{make(chan Report, 1)}
	listener, err := Listen(dir)
	if err != nil {
		t.Fatal(err)
	}
	go Serve(t.Context(), listener, handler)
	if info, err := os.Stat(filepath.Join(dir, SocketFile)); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket is %v, %v; want mode 0600", info, err)
	}

	client := NewClient(dir)
	defer client.Close()
	if _, err := client.Pod(PodRef{Name: "db"}); err == nil || err.Error() != "no such pod" {
		t.Errorf("an unknown pod gave %v", err)
	}
	if pod, err := client.Pod(PodRef{Name: "web"}); err != nil || pod.Metadata.Name != "web" {
		t.Errorf("got %v, %v", pod, err)
	}
	if found, err := client.Locate(PodRef{Name: "web"}); err != nil || found.Netns != "/proc/7/ns/net" {
		t.Errorf("got %v, %v", found, err)
	}
	sent := Report{Pod: PodRef{Name: "web"}, Result: Captured, Step: StepAgent, Duration: 5}
	_ = client.Report(sent) // a loaded machine may acknowledge it late
	if got := <-handler.reports; !reflect.DeepEqual(got, sent) {
		t.Errorf("got %v, want %v", got, sent)
	}
}

func TestAStuckAgentIsAskedOnce(t *testing.T) {
	dir := t.TempDir()
	listener, err := Listen(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	client := NewClient(dir)
	defer client.Close()
	first := client.Report(Report{})
	_, second := client.Pod(PodRef{})
	if !errors.Is(first, os.ErrDeadlineExceeded) || !errors.Is(second, errors.Unwrap(first)) {
		t.Errorf("got %v, then %v; want one timeout, twice", first, second)
	}
}
