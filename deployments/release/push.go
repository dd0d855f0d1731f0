package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"helm.sh/helm/v4/pkg/registry"

	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/internal/version"
)

// chartTimeout bounds each request for a chart, since Helm's client takes no context.
const chartTimeout = 2 * time.Minute

// absent are the answers for a manifest that does not exist. Some registries deny access to a repository until its first push.
var absent = []int{http.StatusNotFound, http.StatusUnauthorized, http.StatusForbidden}

func (r *release) remoteOptions(ctx context.Context) []remote.Option {
	return []remote.Option{remote.WithContext(ctx), remote.WithAuthFromKeychain(r.sources.Logins)}
}

// checkHub makes sure that each repository takes a push, and that this version is not released there yet.
// The charts are pushed last, so they are what marks a release.
func (r *release) checkHub(ctx context.Context) error {
	for _, c := range r.components {
		for _, tag := range []name.Tag{c.imageTag, c.chartTag} {
			if err := remote.CheckPushPermission(tag, r.sources.Logins, remote.DefaultTransport); err != nil {
				return remedy.Wrap(fmt.Errorf("cannot push to %s: %w", tag.Repository, err),
					"check HUB, and log in with `docker login %s` or `podman login %[1]s`", tag.RegistryStr())
			}
		}
		if r.overwrite {
			continue
		}
		_, err := remote.Head(c.chartTag, r.remoteOptions(ctx)...)
		if err == nil {
			return fmt.Errorf("%s is released already; raise the version, or replace that release with OVERWRITE=true", c.chartTag)
		}
		if answer, ok := errors.AsType[*transport.Error](err); !ok || !slices.Contains(absent, answer.StatusCode) {
			return fmt.Errorf("ask whether %s is released already: %w", c.chartTag, err)
		}
	}
	return nil
}

// push returns what it pushed, each by tag and digest. The images go first, so that no chart ever names a missing one.
func (r *release) push(ctx context.Context) ([]string, error) {
	var pushed []string
	for _, c := range r.components {
		if err := remote.WriteIndex(c.imageTag, c.index, r.remoteOptions(ctx)...); err != nil {
			return nil, remedy.Wrap(fmt.Errorf("push %s: %w", c.imageTag, err), "no chart was pushed, so run the release again")
		}
		fmt.Fprintln(r.progress, "pushed", c.pinned)
		pushed = append(pushed, c.pinned)
	}
	for _, c := range r.components {
		digest, err := r.pushChart(ctx, c)
		if err != nil {
			return nil, remedy.Wrap(fmt.Errorf("push %s: %w", c.chartTag, err), "run the release again with OVERWRITE=true")
		}
		pinned := c.chartTag.String() + "@" + digest
		fmt.Fprintln(r.progress, "pushed", pinned)
		pushed = append(pushed, pinned)
	}
	return pushed, nil
}

func (r *release) pushChart(ctx context.Context, c *component) (digest string, err error) {
	archive, err := os.ReadFile(filepath.Join(r.outDir(), c.chartName+"-"+version.Version+".tgz"))
	if err != nil {
		return "", err
	}
	client, err := r.helmClient(ctx, c.chartTag.Repository)
	if err != nil {
		return "", err
	}
	result, err := client.Push(archive, c.chartTag.Name(), registry.PushOptCreationTime(r.date.Format(time.RFC3339)))
	if err != nil {
		return "", err
	}
	return result.Manifest.Digest, nil
}

// helmClient lends Helm's client the images' transport. So both use the same login, and the same choice between
// HTTPS and the plain HTTP of a local registry, and checkHub's answer holds for both.
func (r *release) helmClient(ctx context.Context, repository name.Repository) (*registry.Client, error) {
	login, err := authn.Resolve(ctx, r.sources.Logins, repository)
	if err != nil {
		return nil, err
	}
	loggedIn, err := transport.NewWithContext(ctx, repository.Registry, login, remote.DefaultTransport, []string{repository.Scope(transport.PushScope)})
	if err != nil {
		return nil, err
	}
	answer, err := transport.Ping(ctx, repository.Registry, remote.DefaultTransport)
	if err != nil {
		return nil, err
	}
	options := []registry.ClientOption{registry.ClientOptHTTPClient(&http.Client{Transport: loggedIn, Timeout: chartTimeout})}
	if answer.Insecure {
		options = append(options, registry.ClientOptPlainHTTP())
	}
	return registry.NewClient(options...)
}
