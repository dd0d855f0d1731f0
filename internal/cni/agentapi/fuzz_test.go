package agentapi

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/mesh-capture/istio-cni/internal/mesh"
)

// connectedTo returns a connection on which these bytes arrive and then end, and its other end.
func connectedTo(t *testing.T, data []byte) (near, far *net.UnixConn) {
	const fitsInTheBuffer = 32 << 10
	if len(data) > fitsInTheBuffer {
		t.Skip("the write would block")
	}
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	var ends [2]*net.UnixConn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socket")
		conn, err := net.FileConn(file)
		if err := errors.Join(err, file.Close()); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		ends[i] = conn.(*net.UnixConn)
	}
	if _, err := ends[1].Write(data); err != nil {
		t.Fatal(err)
	}
	if err := ends[1].CloseWrite(); err != nil {
		t.Fatal(err)
	}
	return ends[0], ends[1]
}

// agreeable says yes to every request that reaches it.
type agreeable struct{}

func (agreeable) Pod(context.Context, PodRef) (mesh.Pod, error)        { return mesh.Pod{}, nil }
func (agreeable) Locate(context.Context, PodRef) (Located, error)      { return Located{}, nil }
func (agreeable) Report(Report)                                        {}
func (agreeable) Judge(context.Context, PodRef) (Verdict, error)       { return Verdict{}, nil }
func (agreeable) Enrol(context.Context, Enrolment) (string, error)     { return "nftables", nil }
func (agreeable) Del(Sandbox)                                          {}
func (agreeable) AmbientStatus(context.Context) (AmbientStatus, error) { return AmbientStatus{}, nil }

// FuzzRequests checks that each request gets one line in answer, up to the first that is malformed, and that
// bytes with no descriptor never enrol a pod.
func FuzzRequests(f *testing.F) {
	const pod = `{"namespace":"shop","name":"web-0","uid":"u"}`
	for _, seed := range []string{
		`{"judge":` + pod + "}\n" + `{"enrol":{"pod":` + pod + `,"sandboxID":"s","addrs":["192.0.2.7","2001:db8::7"]}}` + "\n",
		`{"pod":` + pod + "}\n" + `{"report":{"pod":` + pod + `,"result":"captured","step":"agent","duration":5000000}}` + "\n",
		`{"del":{"pod":` + pod + `,"sandboxID":"s","netnsDev":4,"netnsIno":4026532000}}`,
		`{"namespace":` + pod + `}{"locate":` + pod + `}{"ambientStatus":{}}{"later":1}null{"enrol":{"addrs":["x"]}}{}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		const answersFitInTheBuffer = 50
		requests := 0
		for decoder := json.NewDecoder(bytes.NewReader(data)); decoder.Decode(new(request)) == nil; {
			requests++
		}
		if requests > answersFitInTheBuffer {
			t.Skip("the answers would block")
		}
		conn, client := connectedTo(t, data)
		serveConn(t.Context(), conn, agreeable{})
		answers, _ := io.ReadAll(client) // it ends with a reset if the agent left bytes unread
		if got := bytes.Count(answers, []byte("\n")); got != requests {
			t.Errorf("%d requests got %d answers:\n%s", requests, got, answers)
		}
		for line := range bytes.Lines(answers) {
			var answer response
			if err := json.Unmarshal(line, &answer); err != nil || answer.Enrolled != nil {
				t.Errorf("the answer is %s (%v)", line, err)
			}
		}
	})
}

// FuzzAnswers checks that only an answer which says so, and has no error, lets an ambient pod start or gives a verdict.
func FuzzAnswers(f *testing.F) {
	for _, seed := range []string{
		"", "{}\n", "null", `{"enrolled":{"backend":"nftables"}}`, `{"enrolled":null}`, `{"enrolled":{"backend":"x"`,
		`{"enrolled":{},"error":"no ztunnel","refused":true}`,
		`{"verdict":{"pod":{"metadata":{"name":"web-0"}},"ambient":true,"reason":"its labels match"}}`,
	} {
		f.Add([]byte(seed))
	}
	netns, err := os.Open(os.DevNull) // any descriptor will do
	if err != nil {
		f.Fatal(err)
	}
	defer netns.Close()
	f.Fuzz(func(t *testing.T, data []byte) {
		client := func() *Client {
			conn, _ := connectedTo(t, data)
			return &Client{conn: conn, answers: json.NewDecoder(conn)}
		}
		var said struct {
			Error    string
			Enrolled *struct{}
			Verdict  *struct{ Ambient bool }
		}
		sound := json.NewDecoder(bytes.NewReader(data)).Decode(&said) == nil && said.Error == ""
		if _, err := client().Enrol(Enrolment{Netns: netns}); err == nil && (!sound || said.Enrolled == nil) {
			t.Errorf("%q lets a pod start", data)
		}
		if verdict, err := client().Judge(PodRef{}); err == nil && (!sound || said.Verdict == nil || said.Verdict.Ambient != verdict.Ambient) {
			t.Errorf("%q gives the verdict %+v", data, verdict)
		}
	})
}
