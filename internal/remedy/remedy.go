// Package remedy lets an error carry what the user can do about it. Most callers just print the error,
// which reads "cause; remedy". Those that show the two apart, as doctor does, call Split.
package remedy

import (
	"errors"
	"fmt"
	"strings"
)

const separator = "; "

// Error is a failure and the way to cure it.
type Error struct {
	// Cause names the thing that failed, and why.
	Cause error
	// Remedy is an instruction, such as "grant the container NET_ADMIN".
	Remedy string
}

func (e *Error) Error() string { return e.Cause.Error() + separator + e.Remedy }

func (e *Error) Unwrap() error { return e.Cause }

// Wrap adds a remedy, formatted as by fmt.Sprintf, to a cause. It returns nil if the cause is nil.
func Wrap(cause error, format string, args ...any) error {
	if cause == nil {
		return nil
	}
	return &Error{Cause: cause, Remedy: fmt.Sprintf(format, args...)}
}

// New returns an error from the text of a cause and of its remedy.
func New(cause, remedy string) error { return &Error{Cause: errors.New(cause), Remedy: remedy} }

// Split returns an error's message without its remedy, and the remedy, which is empty if it has none.
// Where errors that wrap each other have one each, it takes the outermost, whose author knew the most.
func Split(err error) (cause, remedy string) {
	found, ok := errors.AsType[*Error](err)
	if !ok {
		return err.Error(), ""
	}
	return strings.Replace(err.Error(), found.Error(), found.Cause.Error(), 1), found.Remedy
}
