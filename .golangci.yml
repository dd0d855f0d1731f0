version: "2"
run:
  timeout: 30m
  build-tags: [e2e, soak, bench, compat, kernels, release]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - forbidigo
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
  settings:
    depguard:
      rules:
        independent:
          list-mode: lax
          allow: [istio.io/api/]
          deny:
            - pkg: istio.io
              desc: this is an independent implementation
        istio-api:
          files: ["!${base-path}/internal/operator/**"]
          deny:
            - pkg: istio.io/api
              desc: only the operator needs Istio's types, and whatever links them pays for them at start-up
        # A test in pkg/plugin also checks what the plugin links through other modules.
        plugin-start-up:
          files:
            - "${base-path}/{pkg,cmd/istio-cni}/**"
            - "${base-path}/internal/{mesh,netfilter,cni,dataplane,logging/printable,remedy,suggest,version}/**"
            - "!$test"
          deny:
            - pkg: k8s.io
              desc: whatever istio-cni links is paid for on every pod start

        # The remaining rules keep imports running one way, from a later layer to an earlier one:
        #
        #   1. pkg/capture and the leaves
        #   2. mesh, netfilter
        #   3. cni, operator, and the two backends (netfilter/iptables with pkg/iptables, and likewise nftables)
        #   4. dataplane
        #   5. agent, iptablescmd, kubectlcmd, pkg/plugin
        #   6. cmd
        #
        # Each rule forbids a folder to every file, and then exempts that folder itself and the later layers.
        # So folders of one layer cannot import each other. Tests may import any layer.
        layer-1:
          files:
            - ${base-path}/pkg/capture/**
            - ${base-path}/internal/{envflag,image,logging,remedy,suggest,version,yamldoc}/**
            - ${base-path}/deployments/{*.go,profiles/**}
            - "!$test"
          list-mode: lax
          allow:
            - github.com/mesh-capture/istio-cni/internal/remedy$
            - github.com/mesh-capture/istio-cni/internal/logging/printable$
          deny:
            - pkg: github.com/mesh-capture/istio-cni/
              desc: the first layer imports nothing of this project but internal/remedy, for its errors, and internal/logging/printable
        mesh:
          files:
            - "!${base-path}/internal/mesh/**"
            - &layer-3 "!${base-path}/{internal/cni,internal/operator,{pkg,internal/netfilter}/{iptables,nftables}}/**"
            - &layer-4 "!${base-path}/internal/dataplane/**"
            - &layer-5 "!${base-path}/{internal/agent,internal/iptablescmd,internal/kubectlcmd,pkg/plugin}/**"
            - &layer-6 "!${base-path}/{cmd,deployments/{image,internal,release}}/**"
            - &test-kits "!${base-path}/{test,internal/testutil}/**"
            - "!$test"
          deny:
            - pkg: github.com/mesh-capture/istio-cni/internal/mesh
              desc: &one-way only later layers may import it; move the shared code to an earlier layer (docs/contributing.md, "Layout")
        netfilter:
          files: ["!${base-path}/internal/netfilter/**", *layer-3, *layer-4, *layer-5, *layer-6, *test-kits, "!$test"]
          deny: [{pkg: github.com/mesh-capture/istio-cni/internal/netfilter, desc: *one-way}]
        cni:
          files: ["!${base-path}/internal/cni/**", *layer-4, *layer-5, *layer-6, *test-kits, "!$test"]
          deny: [{pkg: github.com/mesh-capture/istio-cni/internal/cni, desc: *one-way}]
        operator:
          files: ["!${base-path}/internal/operator/**", *layer-4, *layer-5, *layer-6, *test-kits, "!$test"]
          deny: [{pkg: github.com/mesh-capture/istio-cni/internal/operator, desc: *one-way}]
        iptables:
          files: ["!${base-path}/{pkg,internal/netfilter}/iptables/**", *layer-4, *layer-5, *layer-6, *test-kits, "!$test"]
          deny:
            - {pkg: github.com/mesh-capture/istio-cni/pkg/iptables, desc: *one-way}
            - {pkg: github.com/mesh-capture/istio-cni/internal/netfilter/iptables, desc: *one-way}
        nftables:
          files: ["!${base-path}/{pkg,internal/netfilter}/nftables/**", *layer-4, *layer-5, *layer-6, *test-kits, "!$test"]
          deny:
            - {pkg: github.com/mesh-capture/istio-cni/pkg/nftables, desc: *one-way}
            - {pkg: github.com/mesh-capture/istio-cni/internal/netfilter/nftables, desc: *one-way}
        dataplane:
          files: ["!${base-path}/internal/dataplane/**", *layer-5, *layer-6, *test-kits, "!$test"]
          deny: [{pkg: github.com/mesh-capture/istio-cni/internal/dataplane, desc: *one-way}]
        agent:
          files: ["!${base-path}/internal/agent/**", *layer-6, *test-kits, "!$test"]
          deny: [{pkg: github.com/mesh-capture/istio-cni/internal/agent, desc: *one-way}]
        iptablescmd:
          files: ["!${base-path}/internal/iptablescmd/**", *layer-6, *test-kits, "!$test"]
          deny: [{pkg: github.com/mesh-capture/istio-cni/internal/iptablescmd, desc: *one-way}]
        kubectlcmd:
          files: ["!${base-path}/internal/kubectlcmd/**", *layer-6, *test-kits, "!$test"]
          deny: [{pkg: github.com/mesh-capture/istio-cni/internal/kubectlcmd, desc: *one-way}]
        plugin:
          files: ["!${base-path}/pkg/plugin/**", *layer-6, *test-kits, "!$test"]
          deny: [{pkg: github.com/mesh-capture/istio-cni/pkg/plugin, desc: *one-way}]
        cmd:
          files: [*layer-6]
          deny: [{pkg: github.com/mesh-capture/istio-cni/cmd, desc: cmd/ is only wiring; move the code to internal/}]
        charts:
          files: ["!${base-path}/internal/operator/**", *layer-6, *test-kits, "!$test"]
          deny:
            - pkg: github.com/mesh-capture/istio-cni/deployments
              desc: only the operator carries the charts and profiles
        test-kits:
          files: [*test-kits, "!$test"]
          deny:
            - pkg: github.com/mesh-capture/istio-cni/internal/testutil
              desc: &only-tests only tests, test/ and internal/testutil may import it
            - pkg: github.com/mesh-capture/istio-cni/test
              desc: *only-tests
        # A package in none of the folders above may import nothing, so it fails here until it has a layer.
        no-layer:
          files:
            - "!${base-path}/pkg/capture/**"
            - "!${base-path}/internal/{envflag,image,logging,remedy,suggest,version,yamldoc}/**"
            - "!${base-path}/deployments/{*.go,profiles/**}"
            - "!${base-path}/internal/{mesh,netfilter}/**"
            - *layer-3
            - *layer-4
            - *layer-5
            - *layer-6
            - *test-kits
          list-mode: strict
          deny:
            - pkg: $gostd
              desc: &no-layer this package is in no layer; move it into one, or add its folder to the rules in .golangci.yml
            - pkg: github.com/mesh-capture/istio-cni/
              desc: *no-layer
    forbidigo:
      forbid:
        - pattern: ^fmt\.Print(f|ln)?$
          msg: write to the io.Writer that main passed in; the plugin's stdout belongs to the runtime
        - pattern: ^Pdeathsig$|\.Pdeathsig$
          msg: the signal comes when the forking thread ends, which Go may do at any time; use testenv.Start
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt, goimports]
