package recipe

import (
	"cmp"
	"flag"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
)

// Sources say where the images' system files come from.
type Sources struct {
	// Cache is the directory that keeps Debian's packages, which are used where there is no base image.
	Cache string
	// Base is the base image of both images, unless OperatorBase gives the operator's another.
	Base, OperatorBase string
	// Logins are for the registries of the base images.
	Logins authn.Keychain
}

// AddFlags lets a command line set all but the logins.
func (s *Sources) AddFlags(flags *flag.FlagSet) {
	flags.StringVar(&s.Cache, "cache", "", "the directory that keeps downloaded packages")
	flags.StringVar(&s.Base, "base", "", "start from this image, and not from Debian's packages")
	flags.StringVar(&s.OperatorBase, "operator-base", "", "start the operator's image from this one (default that of -base)")
}

func (s Sources) baseOf(r *Recipe) string {
	if r == Operator {
		return cmp.Or(strings.TrimSpace(s.OperatorBase), strings.TrimSpace(s.Base))
	}
	return strings.TrimSpace(s.Base)
}
