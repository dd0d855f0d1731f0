// Package profiles embeds istio-operator's built-in profiles. Each is laid over default.yaml.
package profiles

import "embed"

// Files holds each profile as NAME.yaml.
//
//go:embed *.yaml
var Files embed.FS
