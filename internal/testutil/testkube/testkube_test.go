package testkube

import (
	"context"
	"errors"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
)

func TestAnAccountIsUnderRBACAndFeelsAnOutage(t *testing.T) {
	s := Start(t)
	config, err := clientcmd.BuildConfigFromFlags("", s.KubeconfigFor(t, s.Token(t, "team", "reader")))
	if err != nil {
		t.Fatal(err)
	}
	list := func(ctx context.Context) error {
		_, err := kubernetes.NewForConfigOrDie(config).CoreV1().Pods("").List(ctx, metav1.ListOptions{})
		return err
	}
	if err := list(t.Context()); !apierrors.IsForbidden(err) {
		t.Fatalf("without a grant: got %v, want forbidden", err)
	}

	s.Grant(t, "team", "reader", rbacv1.PolicyRule{APIGroups: []string{""}, Resources: []string{"pods"}, Verbs: []string{"list"}})
	granted := func(ctx context.Context) (bool, error) { return list(ctx) == nil, nil }
	if err := wait.PollUntilContextTimeout(t.Context(), 50*time.Millisecond, time.Minute, true, granted); err != nil {
		t.Fatalf("with a grant: %v", list(t.Context()))
	}

	resume := s.Pause(t)
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if err := list(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("while paused: got %v, want no answer", err)
	}
	resume()
	if err := list(t.Context()); err != nil {
		t.Errorf("after the pause: %v", err)
	}
}
