.PHONY: e2e soak e2e-deps

e2e: e2e-deps ## Test on real Kubernetes nodes in throwaway namespaces (root; TESTFLAGS='-run Name')
	@hack/deps containerd2
	@hack/release images >/dev/null
	CGO_ENABLED=0 go test -tags e2e -count=1 -timeout 45m -v $(TESTFLAGS) ./internal/testutil/testnode ./test/e2e

soak: e2e-deps ## Add and delete 1,000 pods on such a node while faults strike (root; TESTFLAGS='-pods N -seed N')
	CGO_ENABLED=0 go test -tags soak -count=1 -timeout 45m -v ./test/soak $(TESTFLAGS)

e2e-deps:
	@hack/deps e2e
