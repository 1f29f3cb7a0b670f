// Package browse lists, searches and reads files in bounded parts, while others may be changing them.
// The daemon uses it on a workspace, and a sandbox's file server on whatever a command could see.
package browse

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

const (
	// MaxPage is the most entries or matches in one answer.
	MaxPage = 1000
	// MaxPathText is how many bytes of paths end an answer, so that it fits into a message however JSON escapes them.
	MaxPathText = 4 << 20
)

// A Place is a path beneath a root, as the file system has it and as the caller knows it.
type Place struct {
	Root *fstree.Root
	// Path has no symlinks. The root itself is "".
	Path string
	// Shown takes the place of Path in every result.
	Shown string
	// Hidden, unless nil, reports whether an entry of that name is left out, with all that is in it.
	Hidden func(name string) bool
	// InDerived is set if the root lies in version control data or a cache.
	InDerived bool
}

// show returns the caller's name for a path at or beneath p.Path.
func (p Place) show(path string) string {
	return Join(p.Shown, strings.TrimPrefix(path[len(p.Path):], "/"))
}

func (p Place) hides(name string) bool { return p.Hidden != nil && p.Hidden(name) }

// Join puts a relative path after a directory's. Either may be empty. Unlike path.Join, it keeps a "..", which may follow a symlink.
func Join(dir, path string) string {
	if dir == "" || path == "" || strings.HasSuffix(dir, "/") {
		return dir + path
	}
	return dir + "/" + path
}

// A FieldError says which of a caller's parameters is wrong.
type FieldError struct{ Field, Hint, Problem string }

func (e *FieldError) Error() string { return e.Field + ": " + e.Problem }

func invalid(field, hint, format string, args ...any) error {
	return &FieldError{field, hint, fmt.Sprintf(format, args...)}
}

// checkLimit refuses a limit on entries or matches that is out of range.
func checkLimit(limit int) error {
	if limit < 0 || limit > MaxPage {
		return invalid("limit", "leave it out for the default", "must be from 1 to %d, not %d", MaxPage, limit)
	}
	return nil
}

// OutOfReach reports whether err is a job's doing: it has removed, replaced or locked what a walk had found.
func OutOfReach(err error) bool {
	causes := []error{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.EINVAL, unix.EACCES, unix.EPERM, unix.ESRCH, unix.ENAMETOOLONG, unix.ENXIO, unix.EAGAIN}
	return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
}
