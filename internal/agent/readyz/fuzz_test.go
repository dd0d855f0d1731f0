package readyz

import (
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"unicode/utf8"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// FuzzReason checks that a cause and its remedy reach doctor unchanged and apart, and that no text from an earlier
// release's agent passes for being ready.
func FuzzReason(f *testing.F) {
	f.Add("there is no CNI configuration yet", "install the primary CNI")
	f.Add(`{"cause":"a"}; b`, "")
	f.Add("", "\x1b[2J\n")
	var handler atomic.Pointer[http.HandlerFunc]
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { (*handler.Load())(w, r) }))
	defer server.Close()
	f.Fuzz(func(t *testing.T, cause, advice string) {
		ask := func(answer http.HandlerFunc) (string, string) {
			handler.Store(&answer)
			reason, err := Ask(t.Context(), server.Listener.Addr().(*net.TCPAddr).Port)
			if reason == nil {
				t.Fatalf("there is no reason (%v)", err)
			}
			return remedy.Split(reason)
		}
		sent := remedy.New(cause, advice)
		wantCause, wantAdvice := remedy.Split(sent)
		gotCause, gotAdvice := ask(func(w http.ResponseWriter, r *http.Request) { Refuse(w, r, sent) })
		if utf8.ValidString(cause) && utf8.ValidString(advice) && (gotCause != wantCause || gotAdvice != wantAdvice) {
			t.Errorf("%q and %q arrive as %q and %q", wantCause, wantAdvice, gotCause, gotAdvice)
		}
		gotCause, gotAdvice = ask(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, cause, http.StatusServiceUnavailable) })
		if gotCause != strings.TrimSpace(cause) || gotAdvice != "" {
			t.Errorf("the text %q arrives as %q and %q", cause, gotCause, gotAdvice)
		}
	})
}
