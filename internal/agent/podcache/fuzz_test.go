package podcache

import (
	"encoding/json"
	"reflect"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/mesh-capture/istio-cni/internal/mesh"
	"github.com/mesh-capture/istio-cni/internal/mesh/ambient"
	"github.com/mesh-capture/istio-cni/internal/mesh/exclusion"
	"github.com/mesh-capture/istio-cni/internal/mesh/sidecar"
)

// FuzzPod checks that a pod gets the same rules from the agent's cache as from the plugin's own reading of its JSON.
func FuzzPod(f *testing.F) {
	f.Add([]byte(`{"metadata":{"namespace":"shop","labels":{"istio.io/dataplane-mode":"ambient"},
		"annotations":{"ambient.istio.io/dns-capture":"false","mesh-capture/excludeOutboundPorts":"25","istio.io/reroute-virtual-interfaces":"virt0"}},
		"spec":{"containers":[{"name":"app","ports":[{"name":"http","containerPort":8080}],"readinessProbe":{"httpGet":{"port":"http"}},
		"livenessProbe":{"grpc":{"port":9090}},"lifecycle":{"preStop":{"tcpSocket":{"port":81}}}}]},"status":{"podIPs":[{"ip":"192.0.2.7"}]}}`))
	f.Add([]byte(`{"metadata":{"namespace":"shop","annotations":{"sidecar.istio.io/status":"{}","traffic.sidecar.istio.io/excludeInboundPorts":"81"},
		"managedFields":[{"fieldsV1":{"f:spec":{"f:containers":{}}}}]},
		"spec":{"securityContext":{"runAsUser":7},"containers":[{"name":"app"},{"name":"istio-proxy","args":["proxy","sidecar"],
		"env":[{"name":"ISTIO_META_DNS_CAPTURE","value":"true"},{"name":"ISTIO_DUAL_STACK","valueFrom":{}}],"securityContext":{"runAsGroup":1337}}]}}`))
	settings := ambient.DefaultSettings()
	settings.ProbePortsOnly, settings.Exclusions.Allowed = true, []exclusion.Level{exclusion.Pod}
	f.Fuzz(func(t *testing.T, data []byte) {
		var whole corev1.Pod
		if json.Unmarshal(data, &whole) != nil || hasBadPortName(whole) {
			return
		}
		served, err := json.Marshal(whole)
		if err != nil {
			return
		}
		var inPlugin mesh.Pod
		if err := json.Unmarshal(served, &inPlugin); err != nil {
			t.Fatalf("the plugin cannot read %s: %v", served, err)
		}
		cached := Options{Ambient: &settings}.trim(&whole).Pod

		want, got := ambient.Decide(inPlugin, mesh.Namespace{}, settings), ambient.Decide(cached, mesh.Namespace{}, settings)
		if got.Enrol != want.Enrol || !reflect.DeepEqual(got.Config, want.Config) {
			t.Errorf("%s gives %+v, and from the cache %+v", served, want, got)
		}
		wantSidecar, wantErr := sidecar.Decide(inPlugin)
		gotSidecar, gotErr := sidecar.Decide(cached)
		if (gotErr == nil) != (wantErr == nil) || gotSidecar.Capture != wantSidecar.Capture || !reflect.DeepEqual(gotSidecar.Config, wantSidecar.Config) {
			t.Errorf("%s gives %+v (%v), and from the cache %+v (%v)", served, wantSidecar, wantErr, gotSidecar, gotErr)
		}
	})
}

// hasBadPortName is true of a pod that the API server would refuse.
func hasBadPortName(pod corev1.Pod) bool {
	return slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Ports, func(p corev1.ContainerPort) bool { return p.Name != "" && len(validation.IsValidPortName(p.Name)) > 0 })
	})
}
