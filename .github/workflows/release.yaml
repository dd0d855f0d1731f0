name: release

on:
  push:
    tags: ["v*"]

permissions: {}

concurrency: release-${{ github.ref }}

defaults:
  run:
    shell: bash

env:
  # A variable of the repository, like registry.example.com/mesh; see docs/releasing.md.
  HUB: ${{ vars.HUB }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Check that the tag is the version
        run: hack/check-tag "$GITHUB_REF_NAME"
      - name: Check that there is a hub
        run: ': "${HUB:?set the variable HUB of this repository, like registry.example.com/mesh}"'

  test:
    needs: check
    permissions:
      contents: read
    uses: ./.github/workflows/test.yaml

  # This job runs the project's code, so it can neither sign nor write to the repository.
  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Log in to the registry
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: docker login --username "$USERNAME" --password-stdin "${HUB%%/*}" <<<"$PASSWORD"
      - name: Build and push, on Debian, whose packages go into the images
        run: |
          docker run --rm --user "$(id -u):$(id -g)" --volume "$PWD:/src" --workdir /src --volume "$HOME/.docker:/logins:ro" \
            --env HOME=/tmp --env DOCKER_CONFIG=/logins --env GOTOOLCHAIN=auto --env GOFLAGS=-trimpath \
            golang:1.26-bookworm make release HUB="$HUB" \
            DOWNLOAD_URL="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist
          if-no-files-found: error

  sign:
    needs: publish
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write # the release's page
      id-token: write # the identity that signs
      packages: write # the signatures go beside the images
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
      - uses: sigstore/cosign-installer@v4.1.2
      - name: Log in to the registry
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: docker login --username "$USERNAME" --password-stdin "${HUB%%/*}" <<<"$PASSWORD"
      - name: Sign the images, the charts and the checksums
        run: |
          sha256sum --check --strict SHA256SUMS
          xargs --arg-file digests.txt --max-args 1 cosign sign --yes --recursive
          cosign sign-blob --yes --bundle SHA256SUMS.sigstore.json SHA256SUMS
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" ./* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
