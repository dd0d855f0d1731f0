package plugin

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"slices"
	"testing"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"
)

// FuzzPrevResult checks that a pod's addresses are those which CNI's own library finds in the primary CNI's result, in
// every version of the format. A missed one would fail the pod's probes.
func FuzzPrevResult(f *testing.F) {
	f.Add([]byte(`{"cniVersion":"1.0.0","interfaces":[{"name":"eth0"}],"ips":[{"interface":0,"address":"192.0.2.7/24"},{"address":"2001:db8::7/64"}]}`))
	f.Add([]byte(`{"cniVersion":"0.3.1","ips":[{"version":"4","address":"192.0.2.7/32"},{"version":"4","address":"192.0.2.7/24"}]}`))
	f.Add([]byte(`{"cniVersion":"0.2.0","ip4":{"ip":"192.0.2.7/24"},"ip6":{"ip":"2001:db8::7/64"}}`))
	f.Add([]byte(`{"ips":[7,{"address":"fe80::1%eth0"}],"ip4":[]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if addrs := (&call{prevResult: data}).addrs(); slices.Contains(addrs, netip.Addr{}) {
			t.Errorf("%s gives %v", data, addrs)
		}
		// A plugin prints its result with that library, which leaves out the fields of other versions.
		result, err := create.CreateFromBytes(data)
		if err != nil {
			return
		}
		printed, err := json.Marshal(result)
		if err != nil || bytes.Contains(printed, []byte("null")) { // the library cannot convert a list with a null
			return
		}
		converted, err := current.NewResultFromResult(result)
		if err != nil {
			return
		}
		var want []netip.Addr
		for _, ip := range converted.IPs {
			if addr, ok := netip.AddrFromSlice(ip.Address.IP); ok && !slices.Contains(want, addr.Unmap()) {
				want = append(want, addr.Unmap())
			}
		}
		if got := (&call{prevResult: printed}).addrs(); !slices.Equal(got, want) {
			t.Errorf("%s gives %v, want %v", printed, got, want)
		}
	})
}
