name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    name: ${{ matrix.command }}
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test RACE=all, make release-test]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # The tests need Debian, and root with every capability: they make namespaces and run Kubernetes nodes.
      image: golang:1.26-bookworm
      options: --privileged
      # A node keeps the upper layers of its overlay mounts in /tmp, which may not be an overlay itself.
      volumes: [/tmp]
    env:
      GOTOOLCHAIN: auto
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # the last release is built from history
          persist-credentials: false
      - name: Let root use the runner's checkout
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ${{ matrix.command }}
