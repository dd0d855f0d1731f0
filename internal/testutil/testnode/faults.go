package testnode

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// PauseAPIServer freezes the API server, as an outage would, until resume is called or the test ends.
func (n *Node) PauseAPIServer(t testing.TB) (resume func()) {
	t.Helper()
	if n.first != nil {
		return n.first.PauseAPIServer(t)
	}
	return n.Pause(t, n.DaemonPID(t, "kube-apiserver"))
}

// DaemonPID returns the id, in the node, of a daemon such as the kubelet.
func (n *Node) DaemonPID(t testing.TB, program string) string {
	t.Helper()
	return strings.TrimSpace(n.Run(t, "cat", "/run/"+program+".pid"))
}

// Pause freezes a process, by its id in the node, until resume is called or the test ends.
func (n *Node) Pause(t testing.TB, pid string) (resume func()) {
	t.Helper()
	n.Run(t, "busybox", "kill", "-STOP", pid)
	resume = sync.OnceFunc(func() { n.Try("busybox", "kill", "-CONT", pid) }) // it may be gone
	t.Cleanup(resume)
	return resume
}

// Kill ends a process, by its id in the node, with no warning.
func (n *Node) Kill(t testing.TB, pid string) {
	t.Helper()
	n.Run(t, "busybox", "kill", "-KILL", pid)
}

// Reboot cuts the node's power, calls whileDown unless it is nil, and boots the node again. Its processes,
// /run, links and rules go, and its disks stay. While it is down, only NetDir, BinDir and the rest of Dir
// can be reached. The first node takes the control plane with it, and must not have been joined.
//
// The API server may still hold the pods' old status when Reboot returns.
func (n *Node) Reboot(t testing.TB, whileDown func()) {
	t.Helper()
	_, err := fmt.Fprintln(n.power, "off")
	check(t, err)
	if line, err := n.console.ReadString('\n'); line != "down\n" {
		t.Fatalf("the test node did not go down: %q, %v", line, err)
	}
	defer func() { // even if whileDown ends the test, whose cleanups need the node
		n.writeRuntime(t)
		_, err = fmt.Fprintln(n.power, "on")
		check(t, err)
		n.awaitBoot(t)
	}()
	if whileDown != nil {
		whileDown()
	}
}

// RotateToken gives a pod a new service account token the way that the kubelet does, which waits most
// of an hour to do it: a new directory, and one rename of the link to it.
func (n *Node) RotateToken(t testing.TB, pod *corev1.Pod) (token string) {
	t.Helper()
	request, err := n.Client.CoreV1().ServiceAccounts(pod.Namespace).CreateToken(context.Background(), pod.Spec.ServiceAccountName,
		&authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
			BoundObjectRef: &authenticationv1.BoundObjectReference{Kind: "Pod", APIVersion: "v1", Name: pod.Name, UID: pod.UID},
		}}, metav1.CreateOptions{})
	check(t, err)
	volumes, err := filepath.Glob(fmt.Sprintf("/proc/%s/root/var/lib/kubelet/pods/%s/volumes/kubernetes.io~projected/kube-api-access-*", n.pid(), pod.UID))
	if len(volumes) != 1 {
		t.Fatalf("pod %s has the token volumes %v (%v)", pod.Name, volumes, err)
	}
	// The kubelet looks at the volume now and then, and removes directories that it has replaced.
	Eventually(t, "the token to be replaced", func() error {
		at := func(name ...string) string { return filepath.Join(append(volumes[:1:1], name...)...) }
		next := time.Now().Format("..2006_01_02_15_04_05.000000000")
		if err := os.CopyFS(at(next), os.DirFS(at("..data"))); err != nil {
			return err
		}
		if err := os.WriteFile(at(next, "token"), []byte(request.Status.Token), 0o644); err != nil {
			return err
		}
		if err := os.Symlink(next, at(next+".link")); err != nil {
			return err
		}
		return os.Rename(at(next+".link"), at("..data"))
	})
	return request.Status.Token
}

// PrimaryRevision is PrimaryConfig with a mark, to tell one write of it from another.
func PrimaryRevision(number int) string {
	return strings.Replace(PrimaryConfig, `"type": "ptp",`, fmt.Sprintf(`"type": "ptp", "revision": %d,`, number), 1)
}

// WatchConfig runs look every few milliseconds until stop is called or the test ends. Stop returns its errors.
func WatchConfig(t testing.TB, look func() error) (stop func() []error) {
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan []error, 1)
	go func() {
		var errs []error
		for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
			if err := look(); err != nil {
				errs = append(errs, err)
			}
		}
		result <- errs
	}()
	return func() []error {
		cancel()
		return <-result
	}
}
