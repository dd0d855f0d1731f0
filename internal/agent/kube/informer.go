package kube

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
)

// InformerOptions says what an informer follows, and whom it tells how that is going.
type InformerOptions struct {
	Query Query
	// MinWatchTimeout makes each watch last from this long to twice as long before it is renewed.
	// Zero leaves client-go's 5 to 10 minutes.
	MinWatchTimeout time.Duration

	// OnListed, OnWatching and OnError may be nil, and are never called concurrently. They tell of each
	// list that succeeded, each watch that opened, and each failure that leaves the copies stale.
	OnListed   func(count int)
	OnWatching func()
	OnError    func(err error)
}

// Informer keeps a trimmed copy of each object that a query selects, and tells subscribers of changes.
// It lists once and then only watches, unless the server has forgotten where the watch was. While the
// server is unreachable or refuses, it keeps the copies that it has: a failure never reads as a deletion.
//
// It is client-go's shared informer behind typed methods, and is safe for concurrent use. Every
// caller gets the same copies, so none may change them.
type Informer[Trimmed any] struct {
	shared cache.TypedSharedIndexInformer[*entry[Trimmed]]
}

// entry is what the informer stores for an object: the metadata that client-go goes by, and the copy.
type entry[Trimmed any] struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	trimmed Trimmed
}

// DeepCopyObject can be shallow, because an entry is never changed.
func (e *entry[Trimmed]) DeepCopyObject() runtime.Object { return new(*e) }

// apiObject is a pointer to one of the API's types, such as *corev1.Pod.
type apiObject[Object any] interface {
	*Object
	runtime.Object
	metav1.Object
}

// NewInformer returns an empty informer, which Run fills with what trim keeps of each object.
func NewInformer[Object any, Pointer apiObject[Object], Trimmed any](client *Client, options InformerOptions, trim func(*Object) Trimmed) *Informer[Trimmed] {
	toEntry := func(object *Object) runtime.Object {
		meta := Pointer(object)
		return &entry[Trimmed]{
			ObjectMeta: metav1.ObjectMeta{Namespace: meta.GetNamespace(), Name: meta.GetName(), UID: meta.GetUID(), ResourceVersion: meta.GetResourceVersion()},
			trimmed:    trim(object),
		}
	}
	shared := cache.NewSharedIndexInformerWithOptions(newSource(client, options, toEntry), Pointer(new(Object)), cache.SharedIndexInformerOptions{})
	// Objects from a watch are trimmed here. Those from a list already were, as they were read.
	_ = shared.SetTransform(func(object any) (any, error) { // it fails only once the informer has started
		if whole, ok := object.(*Object); ok {
			return toEntry(whole), nil
		}
		return object, nil
	})
	return &Informer[Trimmed]{cache.NewTypedSharedIndexInformer[*entry[Trimmed]](shared)}
}

// Run follows the API server until ctx ends. It retries every failure, so it always returns nil.
func (i *Informer[Trimmed]) Run(ctx context.Context) error {
	i.shared.RunWithContext(ctx)
	return nil
}

// RunUnlessRefused is Run, except that it gives up if there is still no first list when window has passed
// since refused was closed. An agent that lacks a permission for good would otherwise ask for ever.
func (i *Informer[Trimmed]) RunUnlessRefused(ctx context.Context, refused <-chan struct{}, window time.Duration) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		select {
		case <-ctx.Done():
			return
		case <-refused:
		}
		select {
		case <-ctx.Done():
		case <-i.Synced():
		case <-time.After(window):
			stop()
		}
	}()
	return i.Run(ctx)
}

// Synced is closed once the informer holds its first list.
func (i *Informer[Trimmed]) Synced() <-chan struct{} { return i.shared.HasSyncedChecker().Done() }

// HasSynced reports whether Synced is closed.
func (i *Informer[Trimmed]) HasSynced() bool { return i.shared.HasSynced() }

// Get returns the copy of an object, if there is one.
func (i *Informer[Trimmed]) Get(namespace, name string) (trimmed Trimmed, found bool) {
	stored, _, _ := i.shared.GetStore().GetByKey(cache.NewObjectName(namespace, name).String()) // a store in memory has no errors
	e, found := stored.(*entry[Trimmed])
	if !found {
		return trimmed, false
	}
	return e.trimmed, true
}

// Subscriber is told of changes, one at a time and in order. Each subscriber has a goroutine and a
// buffer of its own, so a slow one delays no other. Either function may be nil.
type Subscriber[Trimmed any] struct {
	// Changed gets each object that exists at first, and then each one that is added or changed.
	Changed func(Trimmed)
	// Deleted gets the last known copy of an object that is gone or is no longer selected. That includes
	// one that went while no watch was open, even if a namesake with a new UID has taken its place:
	// Deleted then gets the old object before Changed gets the new one.
	Deleted func(Trimmed)
}

// Subscribe tells a subscriber of changes until ctx ends. It may be called before or during Run. The
// channel is closed once the subscriber has been told of every object in the first list.
func (i *Informer[Trimmed]) Subscribe(ctx context.Context, subscriber Subscriber[Trimmed]) (synced <-chan struct{}, err error) {
	tell := func(receiver func(Trimmed), e *entry[Trimmed]) {
		if receiver != nil && e != nil {
			receiver(e.trimmed)
		}
	}
	registration, err := i.shared.AddTypedEventHandler(cache.TypedResourceEventHandlerFuncs[*entry[Trimmed]]{
		AddFunc: func(added *entry[Trimmed]) { tell(subscriber.Changed, added) },
		UpdateFunc: func(before, after *entry[Trimmed]) {
			if before.UID != after.UID {
				tell(subscriber.Deleted, before)
			}
			if before.ResourceVersion != after.ResourceVersion { // a new list repeats the objects that have not changed
				tell(subscriber.Changed, after)
			}
		},
		DeleteFunc: func(deleted cache.DeletedObject[*entry[Trimmed]]) { tell(subscriber.Deleted, deleted.OptionalObj) },
	})
	if err != nil {
		return nil, fmt.Errorf("subscribe to an informer: %w", err)
	}
	context.AfterFunc(ctx, func() { _ = i.shared.RemoveEventHandler(registration) }) // it fails only for another informer's registration
	return registration.HasSyncedChecker().Done(), nil
}
