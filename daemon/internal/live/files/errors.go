package files

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	againHint   = "call again: the next call starts the sandbox, with its files"
	processHint = "each file call needs a process and a few threads: end some of the sandbox's processes, or stop it"
	roomHint    = "remove some files, or make the sandbox with a larger limits.disk_mb"
)

// explain turns the failure of a call into an error for the caller.
func explain(ctx context.Context, id rpc.SandboxID, err error) error {
	if failure, ok := errors.AsType[*fileproto.Failure](err); ok {
		return explainFailure(failure)
	}
	if ended, ok := errors.AsType[*endedError](err); ok {
		return ended.explain(id)
	}
	refusal, notStarted := errors.AsType[*guestproto.Failure](err)
	stop, stopped := errors.AsType[live.StoppedError](err)
	switch {
	case rpc.CodeOf(err) != "":
		return err
	case ctx.Err() != nil:
		return fault.From(context.Cause(ctx), rpc.CodeCancelled, "")
	case stopped && stop.Cause == rpc.StopShutdown:
		return fault.New(rpc.CodeInterrupted, againHint, "%v", stop)
	case stopped:
		return fault.New(rpc.CodeCancelled, "", "%v", stop)
	case errors.Is(err, sandbox.ErrTooMany):
		return fault.New(rpc.CodeSpawnFailed, "call again when one has ended", "the sandbox %s: %v", id, err)
	case notStarted && refusal.Cause == guestproto.CauseUser:
		return fault.From(err, rpc.CodeUserNotFound, sandbox.UserHint)
	case notStarted:
		return fault.New(rpc.CodeSpawnFailed, processHint, "the sandbox %s cannot start the process that serves its files: %v", id, err)
	case errors.Is(err, wire.ErrProtocol):
		return fault.New(rpc.CodeInternal, "a process in the sandbox may have tampered with it", "the process that serves the files of the sandbox %s: %v", id, err)
	}
	return fault.New(rpc.CodeInterrupted, againHint, "the sandbox %s ended under the call: %v", id, err)
}

// An endedError is a file server's end before its last frame.
type endedError struct {
	guestproto.Exit
	stderr []byte
}

func (e *endedError) Error() string {
	if e.Signal != 0 {
		return "was killed by " + cmp.Or(unix.SignalName(unix.Signal(e.Signal)), "a signal")
	}
	line, _, _ := strings.Cut(string(e.stderr), "\n")
	return fmt.Sprintf("exited with the status %d: %q", e.Code, line)
}

func (e *endedError) explain(id rpc.SandboxID) error {
	subject := "the process that serves the files of the sandbox " + string(id)
	switch {
	case e.Hit.Memory:
		return fault.With(fault.New(rpc.CodeInterrupted, "end some of the sandbox's processes or stop it, and call again",
			"%s was killed at the sandbox's limits.memory_mb", subject), "limit", string(rpc.LimitMemory))
	case e.Hit.HostMemory:
		return fault.New(rpc.CodeInterrupted, "call again", "%s was killed for the host's lack of memory", subject)
	case e.Hit.Processes:
		return fault.With(fault.New(rpc.CodeSpawnFailed, processHint,
			"%s cannot run at the sandbox's limits.max_processes", subject), "limit", string(rpc.LimitProcesses))
	}
	return fault.New(rpc.CodeInterrupted, "the sandbox carries on: call again", "%s %v", subject, e)
}

type explanation struct {
	code rpc.Code
	hint string
}

var byErrno = map[unix.Errno]explanation{
	unix.ENOENT:       {rpc.CodeNotFound, "list the directory to see what is there"},
	unix.EACCES:       {rpc.CodePathDenied, "a command would be refused too: look at its mode and ACL, and at those of the directories above it; with root, `user` (--user) names another user"},
	unix.EPERM:        {rpc.CodePathDenied, "a command would be refused too"},
	unix.EROFS:        {rpc.CodePathDenied, "a sandbox can write to its workspace, $HOME and $TMPDIR, unless its policy makes the workspace read-only"},
	unix.EISDIR:       {rpc.CodeInvalid, "name a file in it"},
	unix.ENOTDIR:      {rpc.CodeInvalid, "list the directories above it to see what is there"},
	unix.ELOOP:        {rpc.CodeInvalid, "look for a symlink that leads to itself"},
	unix.ENAMETOOLONG: {rpc.CodeInvalid, "a path has at most 4,095 bytes, and each name in it 255"},
	unix.EINVAL:       {rpc.CodeInvalid, `a path to move or remove must end in a name, and a directory cannot move into itself`},
	unix.EOPNOTSUPP:   {rpc.CodeInvalid, "its file system cannot do that: leave out any attributes"},
	unix.EEXIST:       {rpc.CodeConflict, "remove what is there first"},
	unix.ENOTEMPTY:    {rpc.CodeConflict, "sandbox.remove with recursive removes all that is in it"},
	unix.EBUSY:        {rpc.CodeConflict, "a mount point cannot be moved or removed"},
	unix.ETXTBSY:      {rpc.CodeConflict, "it is a running program: write another file, and move that over it"},
	unix.ENOSPC:       {rpc.CodeQuotaExceeded, roomHint},
	unix.EDQUOT:       {rpc.CodeQuotaExceeded, roomHint},
	unix.EFBIG:        {rpc.CodeTooLarge, "read it with a command"},
}

var byCause = map[fileproto.Cause]explanation{
	fileproto.CauseSpecial: {rpc.CodeInvalid, "name a regular file, or use a command"},
	fileproto.CauseArchive: {rpc.CodeInvalid, "send a whole, uncompressed tar archive with relative names"},
	fileproto.CauseChanged: {rpc.CodeConflict, "try again when no process is changing it"},
	fileproto.CauseWatches: {rpc.CodeLimitExceeded, "the kernel allows no more inotify watches: watch a smaller directory, or end another watch"},
}

func explainFailure(f *fileproto.Failure) error {
	path, errno := rpc.EscapePath(f.Path), unix.Errno(f.Errno)
	why := cmp.Or(byCause[f.Cause], byErrno[errno], explanation{rpc.CodeInternal, "try the same with a command"})
	subject := fmt.Sprintf("%q", path)
	if f.Cause == fileproto.CauseCwd {
		subject, why.hint = "the sandbox's cwd "+subject, "give an absolute path, or make that directory again"
	}
	e := fault.With(fault.New(why.code, why.hint, "%s: %s", subject, f.Message), "path", path)
	if name := unix.ErrnoName(errno); name != "" {
		return fault.With(e, "errno", name)
	}
	return e
}
