package mesh

import (
	"fmt"

	"github.com/mesh-capture/istio-cni/internal/remedy"
)

// The reasons of warnings, which are also those of the agent's Events.
const (
	AnnotationIgnored   = "AnnotationIgnored"
	CaptureImpossible   = "CaptureImpossible"
	DualStackIncomplete = "DualStackIncomplete"
	ExcludedUIDShared   = "ExcludedUIDShared"
	ExclusionNotAllowed = "ExclusionNotAllowed"
	IgnoredByPlugin     = "IgnoredByPlugin"
	IPFamilyNotCaptured = "IPFamilyNotCaptured"
	IstiodWillRefuse    = "IstiodWillRefuse"
	MisplacedAnnotation = "MisplacedAnnotation"
	MisspeltAnnotation  = "MisspeltAnnotation"
	ProbePortExcluded   = "ProbePortExcluded"
	ProxyIdentityShared = "ProxyIdentityShared"
	ResolversOverridden = "ResolversOverridden"
	SandboxedRuntime    = "SandboxedRuntime"
	SettingHasNoEffect  = "SettingHasNoEffect"
	StatusOutOfDate     = "StatusOutOfDate"
)

// Reasons lists every reason of a warning. All but two can be silenced: see Silenceable.
var Reasons = []string{
	AnnotationIgnored, CaptureImpossible, DualStackIncomplete, ExcludedUIDShared, ExclusionNotAllowed, IgnoredByPlugin,
	IPFamilyNotCaptured, IstiodWillRefuse, MisplacedAnnotation, MisspeltAnnotation,
	ProbePortExcluded, ProxyIdentityShared, ResolversOverridden, SandboxedRuntime, SettingHasNoEffect, StatusOutOfDate,
}

// MaxWarningsPerReason keeps one pod from filling a terminal, a log or the cluster's Events. It is a
// limit for each reason, so that a heap of typos does not hide a container that skips mTLS.
const MaxWarningsPerReason = 5

// Warning is something about a pod that is allowed but is probably not what its author meant.
type Warning struct {
	Reason string `json:"reason"`
	// Message is the whole text: Cause, then Remedy.
	Message string `json:"message"`
	Cause   string `json:"-"`
	Remedy  string `json:"-"`
}

// NewWarning returns a warning with its Message filled in.
func NewWarning(reason, cause, advice string) Warning {
	return Warning{Reason: reason, Message: remedy.New(cause, advice).Error(), Cause: cause, Remedy: advice}
}

// Err returns the warning as a *remedy.Error.
func (w Warning) Err() error { return remedy.New(w.Cause, w.Remedy) }

// FirstFew keeps the first few warnings of each reason, and then one that says that there are more.
func FirstFew(warnings []Warning) (shown []Warning) {
	count := map[string]int{}
	for _, w := range warnings {
		count[w.Reason]++
		switch n := count[w.Reason]; {
		case n <= MaxWarningsPerReason:
			shown = append(shown, w)
		case n == MaxWarningsPerReason+1:
			shown = append(shown, NewWarning(w.Reason,
				fmt.Sprintf("the pod has more than %d warnings of the kind %s, and the rest are not shown", MaxWarningsPerReason, w.Reason),
				"correct these to see the next"))
		}
	}
	return shown
}
