DIST ?= dist

# The commit's date, so that releasing it again gives the same bytes.
RELEASE_DATE = $(or $(SOURCE_DATE_EPOCH),$(shell git log -1 --format=%ct 2>/dev/null || date +%s))

.PHONY: release release-test lint-workflows

release: require-hub ## Push both images and both charts, and write archives, SBOMs and a krew manifest to dist/ (HUB, BASE)
	@CGO_ENABLED=0 go run ./deployments/release $(IMAGE_FLAGS) -arches '$(ARCHES)' -platforms '$(PLATFORMS)' -dist '$(DIST)' \
		-ldflags '$(LDFLAGS)' -date '$(RELEASE_DATE)' $(if $(DOWNLOAD_URL),-download-url '$(DOWNLOAD_URL)') $(if $(OVERWRITE),-overwrite='$(OVERWRITE)')

release-test: ## Release to a registry on loopback, install from it on a real node, and try go install (root; ARCHES, PLATFORMS)
	@hack/deps release
	CGO_ENABLED=0 go test -tags release -vet=off -count=1 -timeout 90m -v $(TESTFLAGS) ./test/release -arches '$(ARCHES)' -platforms '$(PLATFORMS)'

lint: lint-workflows

lint-workflows:
	@hack/deps lint
	PATH='$(ISTIO_CNI_TOOLS)/lint/bin':"$$PATH" actionlint .github/workflows/*.yaml
