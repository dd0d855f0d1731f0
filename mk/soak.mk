.PHONY: soak

soak: e2e-deps ## Add and delete 1,000 pods on a real node while faults strike (root; TESTFLAGS='-pods N -seed N')
	@hack/deps containerd2
	CGO_ENABLED=0 go test -tags soak -vet=off -count=1 -timeout 60m -v ./test/soak $(TESTFLAGS)
