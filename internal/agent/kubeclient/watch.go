package kubeclient

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"time"
)

const (
	listTimeout = time.Minute
	// Retries are spread over a range, so that a cluster's nodes do not return to a restarted server at once.
	firstRetry   = 200 * time.Millisecond
	longestRetry = 15 * time.Second
)

// Query selects objects of one collection.
type Query struct {
	Path           string
	Fields, Labels string
}

func (q Query) url(values url.Values) string {
	values.Set("fieldSelector", q.Fields)
	if q.Labels != "" {
		values.Set("labelSelector", q.Labels)
	}
	return q.Path + "?" + values.Encode()
}

// Mirror keeps a copy of the objects that a Query selects.
type Mirror[T any] interface {
	// Replace gives all of them.
	Replace(all []T)
	Update(object T)
	Delete(object T)
	// Failed says why the copy is going stale. Once it is fresh again it is called with nil.
	Failed(err error)
}

type versioned struct {
	Metadata struct {
		ResourceVersion string `json:"resourceVersion"`
	} `json:"metadata"`
}

// List returns the objects as they are now.
func List[T any](ctx context.Context, c *Client, q Query) ([]T, error) {
	all, _, err := list[T](ctx, c, q, "")
	return all, err
}

// list decodes one item at a time, so memory follows the size of T and not that of the answer.
func list[T any](ctx context.Context, c *Client, q Query, notOlderThan string) (all []T, version string, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	body, err := c.open(ctx, http.MethodGet, q.url(url.Values{"resourceVersion": {notOlderThan}}), nil)
	if err != nil {
		return nil, "", err
	}
	defer body.Close()
	var head versioned
	text := json.NewDecoder(body)
	_, err = text.Token()
	for err == nil && text.More() {
		var key json.Token
		switch key, err = text.Token(); key {
		case "items":
			all, err = items[T](text)
		case "metadata":
			err = text.Decode(&head.Metadata)
		default:
			err = errors.Join(err, text.Decode(new(json.RawMessage)))
		}
	}
	if err == nil {
		_, err = text.Token() // a list that was cut short must not pass for a whole one
	}
	if err != nil {
		return nil, "", fmt.Errorf("read %s: %w", q.Path, err)
	}
	return all, head.Metadata.ResourceVersion, nil
}

func items[T any](text *json.Decoder) ([]T, error) {
	if open, err := text.Token(); err != nil || open == nil {
		return nil, err
	}
	var all []T
	for text.More() {
		var item T
		if err := text.Decode(&item); err != nil {
			return nil, err
		}
		all = append(all, item)
	}
	_, err := text.Token()
	return all, err
}

// Follow keeps a mirror up to date until ctx ends. It lists once and then only watches, unless the
// server has forgotten where it was.
func Follow[T any](ctx context.Context, c *Client, q Query, m Mirror[T]) {
	// Version 0 is served from the server's cache, which is indexed by node.
	version, listed, retry := "0", false, firstRetry
	for {
		var err error
		if !listed {
			var all []T
			if all, version, err = list[T](ctx, c, q, version); err == nil {
				m.Replace(all)
				listed = true
			}
		}
		if listed {
			start := time.Now()
			if err = watch(ctx, c, q, &version, m); time.Since(start) > longestRetry {
				retry = firstRetry
			}
			// 504 is the answer to a version from the future, as after etcd is restored.
			if code := Code(err); code == http.StatusGone || code == http.StatusGatewayTimeout {
				version, listed, err = "", false, nil
			}
		}
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			m.Failed(err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(retry/2 + rand.N(retry/2)):
			retry = min(2*retry, longestRetry)
		}
	}
}

// watch returns nil when the server ends the watch in good order, as it does about once an hour.
func watch[T any](ctx context.Context, c *Client, q Query, version *string, m Mirror[T]) error {
	body, err := c.open(ctx, http.MethodGet, q.url(url.Values{"watch": {"true"}, "allowWatchBookmarks": {"true"}, "resourceVersion": {*version}}), nil)
	if err != nil {
		return err
	}
	defer body.Close()
	m.Failed(nil)
	for text := json.NewDecoder(body); ; {
		var event struct {
			Type   string          `json:"type"`
			Object json.RawMessage `json:"object"`
		}
		if err := text.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("watch %s: %w", q.Path, err)
		}
		if event.Type == "ERROR" {
			status := &StatusError{}
			return errors.Join(json.Unmarshal(event.Object, status), status)
		}
		var head versioned
		var object T
		if err := errors.Join(json.Unmarshal(event.Object, &head), json.Unmarshal(event.Object, &object)); err != nil {
			return fmt.Errorf("watch %s: %w", q.Path, err)
		}
		switch event.Type {
		case "ADDED", "MODIFIED":
			m.Update(object)
		case "DELETED":
			m.Delete(object)
		}
		*version = head.Metadata.ResourceVersion
	}
}
