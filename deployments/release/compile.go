package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/mesh-capture/istio-cni/internal/version"
)

// compile builds programs from cmd/ and returns their directory. Those that have the charts built in get them
// as they would be published now. An overlay gives the compiler the changed files, so the checkout stays as it is.
func (r *release) compile(ctx context.Context, target platform, commands []string) (string, error) {
	changed, err := r.stageCharts()
	if err != nil {
		return "", err
	}
	text, err := json.Marshal(struct{ Replace map[string]string }{changed})
	if err != nil {
		return "", err
	}
	overlay := filepath.Join(r.stage, "overlay.json")
	if err := os.WriteFile(overlay, text, 0o600); err != nil {
		return "", err
	}

	bin := filepath.Join(r.binDir(), target.String())
	args := []string{"build", "-overlay", overlay, "-ldflags", r.ldflags, "-o", bin + string(filepath.Separator)}
	for _, command := range commands {
		args = append(args, "./cmd/"+command)
	}
	if err := execute(ctx, []string{"CGO_ENABLED=0", "GOOS=" + target.os, "GOARCH=" + target.arch}, "go", args...); err != nil {
		return "", fmt.Errorf("compile for %s: %w", target, err)
	}
	return bin, nil
}

// pack makes the archives and packages the charts, with the script of `make dist`.
func (r *release) pack(ctx context.Context) error {
	args := []string{version.Version}
	for _, target := range r.platforms {
		args = append(args, target.String())
	}
	env := []string{
		"DIST=" + r.outDir(), "DIST_BIN=" + r.binDir(), "DIST_CHARTS=" + r.chartsDir(),
		"SOURCE_DATE_EPOCH=" + strconv.FormatInt(r.date.Unix(), 10),
	}
	return execute(ctx, env, "hack/dist", args...)
}

func execute(ctx context.Context, env []string, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), env...)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", program, err, bytes.TrimSpace(out))
	}
	return nil
}
