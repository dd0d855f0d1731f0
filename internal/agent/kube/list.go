package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
)

// listTimeout bounds a list, until its last item is read.
const listTimeout = time.Minute

// Query selects objects of one resource. An empty field does not narrow the selection.
type Query struct {
	Resource       schema.GroupVersionResource
	Namespace      string
	Fields, Labels string
}

// collectionRequest prepares a list or a watch of the objects that a query selects.
func (c *Client) collectionRequest(query Query, options metav1.ListOptions, timeout time.Duration) (*rest.Request, error) {
	request, err := c.request(http.MethodGet, Target{Resource: query.Resource, Namespace: query.Namespace}, timeout)
	if err != nil {
		return nil, err
	}
	options.FieldSelector, options.LabelSelector = query.Fields, query.Labels
	return request.SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion), nil
}

// List returns what trim keeps of each object, as the objects are now.
func List[Object, Trimmed any](ctx context.Context, client *Client, query Query, trim func(*Object) Trimmed) ([]Trimmed, error) {
	items, _, err := list(ctx, client, query, "", trim)
	return items, err
}

// list returns objects that are at least as new as a resource version, and the version that they are
// of. The API server answers from its cache unless the version is empty.
func list[Object, Trimmed any](ctx context.Context, client *Client, query Query, notOlderThan string, trim func(*Object) Trimmed) ([]Trimmed, string, error) {
	request, err := client.collectionRequest(query, metav1.ListOptions{ResourceVersion: notOlderThan}, listTimeout)
	if err != nil {
		return nil, "", err
	}
	body, err := request.Stream(ctx)
	if err != nil {
		return nil, "", describe(err)
	}
	defer body.Close()
	var items []Trimmed
	metadata, err := decodeList(body, func(object *Object) { items = append(items, trim(object)) })
	if err != nil {
		return nil, "", fmt.Errorf("read the list of %s: %w", query.Resource.Resource, err)
	}
	return items, metadata.ResourceVersion, nil
}

// decodeList hands over one item at a time. client-go would hold the whole answer and all of its
// decoded objects at once, and paging does not help, because the server's cache may ignore a limit.
func decodeList[Object any](body io.Reader, each func(*Object)) (metav1.ListMeta, error) {
	var metadata metav1.ListMeta
	decoder := json.NewDecoder(body)
	if _, err := decoder.Token(); err != nil {
		return metadata, err
	}
	for decoder.More() {
		key, err := decoder.Token()
		if err != nil {
			return metadata, err
		}
		switch key {
		case "items":
			err = decodeItems(decoder, each)
		case "metadata":
			err = decoder.Decode(&metadata)
		default:
			err = decoder.Decode(new(json.RawMessage))
		}
		if err != nil {
			return metadata, err
		}
	}
	_, err := decoder.Token() // the closing brace: a list that was cut short must not pass for a whole one
	return metadata, err
}

func decodeItems[Object any](decoder *json.Decoder, each func(*Object)) error {
	opening, err := decoder.Token()
	if err != nil || opening == nil { // an empty list may be null
		return err
	}
	for decoder.More() {
		object := new(Object)
		if err := decoder.Decode(object); err != nil {
			return err
		}
		each(object)
	}
	_, err = decoder.Token()
	return err
}
