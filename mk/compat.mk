APIDIFF_VERSION := v0.0.0-20261211212107-2c960c75c82f
APIDIFF := $(ISTIO_CNI_TOOLS)/apidiff-$(APIDIFF_VERSION)/apidiff

.PHONY: compat

compat: $(APIDIFF) ## Check that the last release's Go API, flags, variables, values and metrics still exist (root)
	@hack/release >/dev/null
	@hack/deps test
	APIDIFF='$(APIDIFF)' CGO_ENABLED=0 go test -tags compat -vet=off -count=1 -timeout 20m -v $(TESTFLAGS) ./test/compat

$(APIDIFF):
	CGO_ENABLED=0 GOBIN=$(@D) go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)
