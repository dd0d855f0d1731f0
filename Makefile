MODULE   := github.com/mesh-capture/istio-cni
VERSION  := $(shell sed -n 's/^const Version = "\(.*\)"/\1/p' internal/version/version.go)
COMMIT   := $(shell git rev-parse --short HEAD 2>/dev/null)
LDFLAGS  := -s -w -X $(MODULE)/internal/version.commit=$(COMMIT)
COMMANDS := $(notdir $(wildcard cmd/*))

# Programs that tests need and that the system does not package go here; see hack/deps.
export ISTIO_CNI_TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/istio-cni/tools
export PATH := $(PATH):/usr/sbin:/sbin

GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT := $(ISTIO_CNI_TOOLS)/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint

.PHONY: build $(COMMANDS) demo test lint vet clean help

build: $(COMMANDS) ## Write static binaries to bin/

$(COMMANDS):
	CGO_ENABLED=0 go build -ldflags '$(LDFLAGS)' -o bin/$@ ./cmd/$@

demo: istio-cni ## Capture a pod's traffic in throwaway namespaces (MODE=ambient, POD=manifest.yaml)
	@hack/demo $(POD)

test: ## Run every test but compat and e2e, most with the race detector (RACE=all; PACKAGES)
	@hack/test $(TESTFLAGS)

lint: $(GOLANGCI_LINT) ## Run the pinned golangci-lint, and actionlint on the workflows
	CGO_ENABLED=0 $(GOLANGCI_LINT) run ./...

vet: ## Run go vet
	CGO_ENABLED=0 go vet -tags e2e,soak,bench,compat,kernels,release ./...

$(GOLANGCI_LINT):
	CGO_ENABLED=0 GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

clean: ## Remove bin/ and dist/
	rm -rf bin dist

help: ## List the targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 14

include $(wildcard mk/*.mk)
