package kube

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer"
)

// Namespaces is a resource that only a client from WithNamespaces can watch.
var Namespaces = corev1.SchemeGroupVersion.WithResource("namespaces")

// WithNamespaces returns a client that shares this one's connections, and can decode Namespaces too.
func (c *Client) WithNamespaces() *Client {
	scheme := newScheme()
	scheme.AddKnownTypes(corev1.SchemeGroupVersion, &corev1.Namespace{})
	return &Client{server: c.server, transport: c.transport, codecs: serializer.NewCodecFactory(scheme).WithoutConversion()}
}
