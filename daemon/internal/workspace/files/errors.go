package files

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

const hiddenHint = "secret paths, .gitconfig and .task_env_* are only for commands in the workspace"

// ErrNoRoom is in the error of a change that the file system refused. Only the caller knows whether that is the quota.
var ErrNoRoom = errors.New("no space left on device")

var (
	errLeadsOut      = errors.New("leads out")
	errLeadsToHidden = errors.New("leads to a hidden path")
	errLoop          = errors.New("symlink loop")
	errSpecial       = errors.New("not a regular file")
	errReadOnly      = errors.New("read-only")
	errRefilled      = errors.New("refilled")
)

// explanations are the causes that a caller can do something about.
var explanations = []struct {
	cause      error
	code       rpc.Code
	text, hint string
}{
	{errLeadsOut, rpc.CodePathDenied, "leads out of the workspace, through a symlink", "a symlink's target must be inside /workspace"},
	{errLeadsToHidden, rpc.CodePathDenied, "leads to a hidden path, through a symlink", hiddenHint},
	{fstree.ErrSpared, rpc.CodePathDenied, "holds hidden paths, which stay; all else in it is removed", "remove them with a command, such as rm -r"},
	{errLoop, rpc.CodePathDenied, "leads through too many symlinks", "look for a symlink that leads to itself"},
	{unix.ELOOP, rpc.CodePathDenied, "was swapped with a symlink while in use", "try again when no job is changing it"},
	{unix.EXDEV, rpc.CodePathDenied, "was moved while in use", "try again when no job is changing it"},
	{unix.EACCES, rpc.CodePathDenied, "is closed by its permissions, or by a directory's above it", "change them with a command, such as chmod u+rwX"},
	{errReadOnly, rpc.CodePathDenied, "is read-only", "if it is meant to change, first run the command chmod u+w on it"},
	{fstree.ErrTooMany, rpc.CodeTooLarge, "takes in a directory with too many entries", "go through it with a command, such as find"},
	{errRefilled, rpc.CodeConflict, "got new entries while it was being removed", "try again when no job is changing it"},
	{unix.ENOENT, rpc.CodeNotFound, "does not exist", "list the directory to see what is there"},
	{unix.ENOTDIR, rpc.CodeInvalid, "goes through something that is not a directory", "list the directories above it to see what is there"},
	{unix.EISDIR, rpc.CodeInvalid, "is a directory", "name a file in it"},
	{unix.ENOTEMPTY, rpc.CodeInvalid, "is a directory that is not empty", "set recursive (--recursive) to remove all that is in it"},
	{errSpecial, rpc.CodeInvalid, "is a pipe, a socket or a device", "name a regular file"},
	{unix.ENXIO, rpc.CodeInvalid, "is a pipe, a socket or a device", "name a regular file"},
	{unix.ENAMETOOLONG, rpc.CodeInvalid, "is too long", "a path has at most 65,535 bytes and 4,096 names, of 255 bytes each"},
	{context.Canceled, rpc.CodeCancelled, "was not gone through: the call was cancelled", "call again"},
	{context.DeadlineExceeded, rpc.CodeTimedOut, "was not gone through in time", "name a smaller directory"},
}

// explain turns the failure of an operation on a path into an error for the caller. It passes nil on.
func explain(given string, err error) error {
	if err == nil {
		return nil
	}
	if refusal := Refusal(err); refusal != nil {
		return refusal
	}
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return fmt.Errorf("%q: %w", given, ErrNoRoom)
	}
	for _, e := range explanations {
		if errors.Is(err, e.cause) {
			return fault.With(fault.New(e.code, e.hint, "%q %s", given, e.text), "path", given)
		}
	}
	return fault.With(fault.New(rpc.CodeInternal, "tell the operator, if it happens again", "%q: %v", given, err), "path", given)
}

func denied(given, hint, why string) error {
	return fault.With(fault.New(rpc.CodePathDenied, hint, "%q %s", given, why), "path", given)
}

func invalid(field, hint, format string, args ...any) error {
	e := fault.Invalid(field, format, args...)
	e.Hint = hint
	return e
}
