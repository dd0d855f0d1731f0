package readyz

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

func serve(t *testing.T, handler http.HandlerFunc) (url string, port int) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL, server.Listener.Addr().(*net.TCPAddr).Port
}

func TestTheReasonArrivesWithItsRemedyApart(t *testing.T) {
	for name, tc := range map[string]struct {
		reason     error
		cause, fix string
	}{
		"both have a semicolon": {fmt.Errorf("copy: %w", remedy.New("a; b\nc", "do d; then e")), "copy: a; b\nc", "do d; then e"},
		"there is no remedy":    {errors.New("a; b"), "a; b", ""},
	} {
		t.Run(name, func(t *testing.T) {
			url, port := serve(t, func(w http.ResponseWriter, r *http.Request) { Refuse(w, r, tc.reason) })
			reason, err := Ask(t.Context(), port)
			if reason == nil || err != nil {
				t.Fatalf("got %v, %v", reason, err)
			}
			if cause, fix := remedy.Split(reason); cause != tc.cause || fix != tc.fix {
				t.Errorf("got cause %q and remedy %q", cause, fix)
			}

			response, err := http.Get(url)
			if err != nil {
				t.Fatal(err)
			}
			defer response.Body.Close()
			text, err := io.ReadAll(response.Body)
			if err != nil || response.StatusCode != http.StatusServiceUnavailable || string(text) != tc.reason.Error()+"\n" {
				t.Errorf("any other client got %d %q, %v", response.StatusCode, text, err)
			}
		})
	}
}

func TestAskUnderstandsOtherAnswers(t *testing.T) {
	_, ready := serve(t, func(http.ResponseWriter, *http.Request) {})
	if reason, err := Ask(t.Context(), ready); reason != nil || err != nil {
		t.Errorf("a ready agent: got %v, %v", reason, err)
	}
	_, earlier := serve(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "starting", http.StatusServiceUnavailable) })
	if reason, err := Ask(t.Context(), earlier); reason == nil || reason.Error() != "starting" || err != nil {
		t.Errorf("an agent that sends only text: got %v, %v", reason, err)
	}
}
