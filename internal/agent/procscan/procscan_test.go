package procscan

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/remedy"
	"github.com/mesh-capture/istio-cni/internal/testutil/testagent"
)

const (
	uidA   = "0a1b2c3d-1111-2222-3333-444455556666"
	uidB   = "0b1b2c3d-1111-2222-3333-444455556666"
	static = "0123456789abcdef0123456789abcdef"
)

func TestUIDsInCgroups(t *testing.T) {
	systemd := strings.ReplaceAll(uidA, "-", "_")
	for cgroups, want := range map[string][]string{
		"4:cpu:/kubepods/burstable/pod" + uidA + "/abc\n3:pids:/kubepods/burstable/pod" + uidA + "/abc\n":          {uidA},
		"0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod" + systemd + ".slice/crio-abc.scope\n": {uidA},
		"0::/../../kubepods-pod" + systemd + ".slice/cri-containerd-abc.scope\n":                                   {uidA},
		"0::/system.slice/containerd.service/kubepods-besteffort-pod" + systemd + ".slice:cri-containerd:abc\n":    {uidA},
		"0::/kubepods/pod" + static + "/abc\n":                                                                     {static},
		"0::/kubepods/pod" + uidA + "/abc/kubepods/pod" + uidB + "/def\n":                                          {uidA, uidB},
		"0::/system.slice/podman.service\n":                                                                        nil,
	} {
		if got := uidsIn([]byte(cgroups)); !slices.Equal(got, want) {
			t.Errorf("%q: got %v, want %v", cgroups, got, want)
		}
	}
}

func TestARealProcessHasAStartTime(t *testing.T) {
	self, file, err := openProcess("/proc", "self")
	if err != nil || self.started == 0 || self.netns == 0 {
		t.Fatalf("got %+v, %v", self, err)
	}
	file.Close()
}

func podWith(uid, mirrorOf string) mesh.Pod {
	return mesh.Pod{Metadata: mesh.Metadata{UID: uid, Annotations: map[string]string{"kubernetes.io/config.mirror": mirrorOf}}}
}

func TestWhoseNamespaceItIs(t *testing.T) {
	proc := testagent.NewProc(t, t.TempDir())
	a, nested, mirrored := testagent.NewNetns(t), testagent.NewNetns(t), testagent.NewNetns(t)
	proc.Add(testagent.PodCgroup(uidA), proc.Host) // CRI-O's conmon
	proc.Add("/system.slice/containerd.service", a)
	first := proc.Add(testagent.PodCgroup(uidA), a)
	proc.Add(testagent.PodCgroup(uidA), nested)
	proc.Add(testagent.PodCgroup(uidB), proc.Host)
	proc.Add(testagent.PodCgroup(uidB), a) // a debugging pod that entered it
	proc.Add(testagent.PodCgroup(static), mirrored)
	index, err := Scan(proc.Dir)
	if err != nil {
		t.Fatal(err)
	}

	for name, tc := range map[string]struct {
		pod  mesh.Pod
		want *testagent.Netns
	}{
		"a pod has its oldest namespace but the host's": {podWith(uidA, ""), a},
		"a visitor has none":                            {podWith(uidB, ""), nil},
		"a mirror has its static pod's":                 {podWith("other", static), mirrored},
		"a mirror annotation claims no ordinary pod":    {podWith("other", uidA), nil},
	} {
		sandbox, err := index.Open(tc.pod)
		if tc.want == nil || err != nil {
			if tc.want != nil || !errors.Is(err, ErrNone) {
				t.Errorf("%s: %v", name, err)
			}
			continue
		}
		want, _ := os.Stat(tc.want.Path)
		for _, path := range []string{sandbox.Path(), sandbox.SharedPath} {
			if got, err := os.Stat(path); err != nil || !os.SameFile(got, want) {
				t.Errorf("%s: %s is another namespace (%v)", name, path, err)
			}
		}
		sandbox.Close()
	}

	if err := errors.Join(os.RemoveAll(first), os.Rename(proc.Add(testagent.PodCgroup(uidB), a), first)); err != nil {
		t.Fatal(err)
	}
	if _, err := index.Open(podWith(uidA, "")); !errors.Is(err, ErrNone) {
		t.Errorf("after its PID went to another pod: %v", err)
	}
}

func TestNothingIsFoundUnlessTheHostsNamespaceIsKnown(t *testing.T) {
	index, err := Scan(t.TempDir())
	if index != nil || !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("got %v, %v; want no index, for want of process 1", index, err)
	}
	if _, advice := remedy.Split(err); !strings.HasPrefix(advice, "repair.repairPods=true") {
		t.Errorf("the remedy is %q", advice)
	}
}
