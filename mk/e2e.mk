# How many tests run at once, each on its own node. They mostly wait, so one more than the cores keeps those busy.
E2E_NODES ?= $(shell echo $$(($$(nproc) + 1)))

.PHONY: e2e e2e-deps

e2e: e2e-deps ## Test on real Kubernetes nodes in throwaway namespaces (root; TESTFLAGS='-run Name')
	@hack/deps containerd2
	@hack/release images >/dev/null
	CGO_ENABLED=0 go test -tags e2e -vet=off -parallel $(E2E_NODES) -count=1 -timeout 45m -v $(TESTFLAGS) ./internal/testutil/testnode ./test/e2e

e2e-deps:
	@hack/deps e2e
