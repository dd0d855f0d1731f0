package kubeclient

import (
	"context"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// The pod cache's tests use a real API server. This one is scripted, for the faults that a real one
// does not have on demand.
func scripted(t *testing.T, handler http.HandlerFunc) Credential {
	server := httptest.NewTLSServer(handler)
	t.Cleanup(server.Close)
	return Credential{Server: server.URL, Token: "one", CA: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})}
}

type named struct{ Name string }

type journal struct{ lines []string }

func (j *journal) Replace(all []named) { j.lines = append(j.lines, fmt.Sprint("replace ", all)) }
func (j *journal) Update(o named)      { j.lines = append(j.lines, "update "+o.Name) }
func (j *journal) Delete(o named)      { j.lines = append(j.lines, "delete "+o.Name) }
func (j *journal) Failed(err error) {
	if err != nil {
		j.lines = append(j.lines, "failed")
	}
}

func TestFollowResumesWhereItWasAndListsOnlyWhenItMust(t *testing.T) {
	event := func(kind, name string, version int) string {
		return fmt.Sprintf(`{"type":%q,"object":{"name":%q,"metadata":{"resourceVersion":"%d"}}}`, kind, name, version)
	}
	answers := []string{
		`{"metadata":{"resourceVersion":"1"},"items":[{"name":"cut short"}`,
		`{"kind":"List","metadata":{"resourceVersion":"2"},"items":[{"name":"a"}]}`,
		event("ADDED", "b", 3) + event("DELETED", "a", 4) + event("BOOKMARK", "", 5),
		`{"type":"ERROR","object":{"code":410}}`,
		`{"metadata":{"resourceVersion":"9"},"items":null}`,
	}
	ctx, stop := context.WithCancel(t.Context())
	asked := make(chan string, len(answers)+1)
	credential := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		turn := len(asked)
		asked <- r.URL.Query().Get("watch") + "@" + r.URL.Query().Get("resourceVersion")
		if turn == len(answers) {
			stop()
		} else {
			fmt.Fprint(w, answers[turn])
		}
	})
	var j journal
	Follow(ctx, New(func() (Credential, error) { return credential, nil }), Query{Path: "/things"}, &j)
	if diff := cmp.Diff([]string{"failed", "replace [{a}]", "update b", "delete a", "replace []"}, j.lines); diff != "" {
		t.Error(diff)
	}
	for _, want := range []string{"@0", "@", "true@2", "true@5", "@", "true@9"} {
		if got := <-asked; got != want {
			t.Errorf("got request %q, want %q", got, want)
		}
	}
}

func TestEachRequestUsesTheCurrentCredential(t *testing.T) {
	credential := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer two" {
			http.Error(w, "<html>", http.StatusUnauthorized)
		}
	})
	client := New(func() (Credential, error) { return credential, nil })
	send := func() error { return client.Send(t.Context(), http.MethodPost, "/", nil) }
	if err := send(); Code(err) != http.StatusUnauthorized {
		t.Errorf("the old token: %v", err)
	}
	credential.Token = "two"
	if err := send(); err != nil {
		t.Errorf("the new token: %v", err)
	}
	credential.CA = []byte("not PEM")
	if err := send(); err == nil || !strings.Contains(err.Error(), "--kube-ca-file") {
		t.Errorf("a bad CA: %v", err)
	}
}

func TestPathKeepsNamesAsText(t *testing.T) {
	if got, want := Path(Core, "a/b", "pods", "c?d"), "/api/v1/namespaces/a%2Fb/pods/c%3Fd"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
