package agentapi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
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
	return Located{Pod: pod, Netns: "/proc/7/ns/net"}, err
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

// A plugin and an agent of different releases share these lines, so they are spelt out here.
func TestTheLinesOnTheSocket(t *testing.T) {
	dir, handler := t.TempDir(), onePod{make(chan Report, 1)}
	listener, err := Listen(dir)
	if err != nil {
		t.Fatal(err)
	}
	go Serve(t.Context(), listener, handler)
	conn, err := net.Dial("unix", filepath.Join(dir, "agent.sock"))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	answers := json.NewDecoder(conn)
	type answer struct{ Error, Name, Netns string }
	for _, tc := range []struct {
		request string
		want    answer
	}{
		{`{"pod":{"namespace":"shop","name":"web","uid":"1","future":true}}`, answer{Name: "web"}},
		{`{"pod":{"namespace":"shop","name":"db"}}`, answer{Error: "no such pod"}},
		{`{"locate":{"namespace":"shop","name":"web"}}`, answer{Name: "web", Netns: "/proc/7/ns/net"}},
		{`{"future":{}}`, answer{Error: "this release of the node agent does not know the request"}},
		{`{"report":{"pod":{"namespace":"shop","name":"web","uid":"1"},"result":"captured","reason":"r","step":"apiserver",` +
			`"backend":"nftables","hostBackend":"nftables","netns":"/n","duration":5}}`, answer{}},
	} {
		fmt.Fprintln(conn, tc.request)
		var got struct {
			Error, Netns string
			Pod          struct{ Metadata struct{ Name string } }
		}
		if err := answers.Decode(&got); err != nil || (answer{got.Error, got.Pod.Metadata.Name, got.Netns}) != tc.want {
			t.Errorf("%s: got %+v, %v; want %+v", tc.request, got, err, tc.want)
		}
	}
	want := Report{Pod: PodRef{"shop", "web", "1"}, Result: Captured, Reason: "r", Step: StepAPIServer, Backend: "nftables", HostBackend: "nftables", Netns: "/n", Duration: 5}
	if got := <-handler.reports; !reflect.DeepEqual(got, want) {
		t.Errorf("got the report %+v, want %+v", got, want)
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

func TestThePluginReadsEachOfItsFieldsAsTheAgentWritesIt(t *testing.T) {
	for read := range reflect.TypeFor[pluginResponse]().Fields() {
		written, _ := reflect.TypeFor[response]().FieldByName(read.Name)
		if written.Type != read.Type || written.Tag.Get("json") != read.Tag.Get("json")+",omitempty" {
			t.Errorf("the plugin reads %s as %v `%s`, and the agent writes %v `%s`", read.Name, read.Type, read.Tag, written.Type, written.Tag)
		}
	}
}
