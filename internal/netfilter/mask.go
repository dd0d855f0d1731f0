package netfilter

import "github.com/mesh-capture/istio-cni/pkg/capture"

// MaskOf turns a mask that was read from the kernel into the rule model's, where zero stands for every
// bit. It fails for a mask of no bits, which the model cannot express.
func MaskOf(bits uint32) (mask capture.Mask, ok bool) {
	if capture.Mask(bits).IsWhole() {
		return 0, bits != 0
	}
	return capture.Mask(bits), true
}
