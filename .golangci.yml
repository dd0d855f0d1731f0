version: "2"
run:
  timeout: 30m
  build-tags: [e2e, soak, bench, compat]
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
          deny:
            - pkg: istio.io
              desc: this is an independent implementation
        plugin-start-up:
          files: ["**/pkg/**", "**/cmd/istio-cni/**", "**/internal/{mesh,netfilter,cni,dataplane}/**", "!$test"]
          deny:
            - pkg: k8s.io
              desc: whatever istio-cni links is paid for on every pod start
    forbidigo:
      forbid:
        - pattern: ^fmt\.Print(f|ln)?$
          msg: write to the io.Writer that main passed in; the plugin's stdout belongs to the runtime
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
