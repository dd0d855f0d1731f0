ARCH   ?= $(shell go env GOARCH)
ARCHES ?= amd64 arm64
TAG    ?= $(VERSION)

BUILD_IMAGES = CGO_ENABLED=0 go run ./deployments/image -cache '$(ISTIO_CNI_TOOLS)/debian' -tag '$(TAG)' $(if $(HUB),-hub '$(HUB)')

.PHONY: image push require-hub FORCE

image: bin/linux-$(ARCH) ## Write dist/install-cni.tar and dist/operator.tar (ARCH, HUB, TAG)
	$(BUILD_IMAGES) -out dist $(ARCH)=$<

push: require-hub $(ARCHES:%=bin/linux-%) ## Push both images for amd64 and arm64 (HUB=registry.example.com/mesh, TAG)
	$(BUILD_IMAGES) -push $(foreach arch,$(ARCHES),$(arch)=bin/linux-$(arch))

require-hub:
	$(if $(HUB),,$(error say where to push: make push HUB=registry.example.com/mesh))

bin/linux-%: FORCE
	CGO_ENABLED=0 GOOS=linux GOARCH=$* go build -ldflags '$(LDFLAGS)' -o $@/ ./cmd/...
