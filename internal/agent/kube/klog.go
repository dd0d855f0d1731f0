package kube

import (
	"context"
	"log/slog"

	"k8s.io/klog/v2"
)

// klogVerbosity is the highest of klog's levels that is kept. From 3 up, client-go narrates normal work.
const klogVerbosity = 2

// RouteLogs sends what client-go logs through klog to log, at debug level. Its errors go there too:
// it logs one for each failed attempt, whereas the agent reports an outage once, in its own words.
// Call it before any request is made.
func RouteLogs(log *slog.Logger) {
	klog.SetSlogLogger(slog.New(debugHandler{log.Handler()}))
}

// debugHandler turns every record into a debug record. klog's verbosity n arrives as level -n.
type debugHandler struct{ next slog.Handler }

func (h debugHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= -klogVerbosity && h.next.Enabled(ctx, slog.LevelDebug)
}

func (h debugHandler) Handle(ctx context.Context, record slog.Record) error {
	// klog hands over errors without asking whether they are enabled.
	if !h.Enabled(ctx, record.Level) {
		return nil
	}
	record.Level = slog.LevelDebug
	return h.next.Handle(ctx, record)
}

func (h debugHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return debugHandler{h.next.WithAttrs(attrs)}
}

func (h debugHandler) WithGroup(name string) slog.Handler {
	return debugHandler{h.next.WithGroup(name)}
}
