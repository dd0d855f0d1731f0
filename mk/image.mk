ARCH   ?= $(shell go env GOARCH)
ARCHES ?= amd64 arm64
TAG    ?= $(VERSION)

IMAGE_FLAGS = -cache '$(ISTIO_CNI_TOOLS)/debian' -tag '$(TAG)' $(if $(HUB),-hub '$(HUB)') \
	$(if $(BASE),-base '$(BASE)') $(if $(OPERATOR_BASE),-operator-base '$(OPERATOR_BASE)')
BUILD_IMAGES = CGO_ENABLED=0 go run ./deployments/image $(strip $(IMAGE_FLAGS))

.PHONY: image push require-hub FORCE

image: bin/linux-$(ARCH) ## Write dist/install-cni.tar and dist/operator.tar (ARCH, HUB, TAG, BASE)
	$(BUILD_IMAGES) -out dist $(ARCH)=$<

push: require-hub $(ARCHES:%=bin/linux-%) ## Push both images for amd64 and arm64 (HUB=registry.example.com/mesh, TAG, BASE)
	$(BUILD_IMAGES) -push $(foreach arch,$(ARCHES),$(arch)=bin/linux-$(arch))

require-hub:
	$(if $(HUB),,$(error say where to push: make $(firstword $(filter push release,$(MAKECMDGOALS)) push) HUB=registry.example.com/mesh))

bin/linux-%: FORCE
	CGO_ENABLED=0 GOOS=linux GOARCH=$* go build -ldflags '$(LDFLAGS)' -o $@/ ./cmd/...
