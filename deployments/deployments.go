// Package deployments embeds the Helm charts, so that istio-operator renders the same files that
// Helm users install.
package deployments

import "embed"

// Charts holds each chart under charts/NAME.
//
//go:embed all:charts
var Charts embed.FS
