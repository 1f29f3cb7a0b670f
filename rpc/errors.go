package rpc

import (
	"errors"
	"strings"
)

// A Code classifies an Error. Decide by it, never by the message.
type Code string

// The codes.
const (
	CodeInvalid  Code = "request.invalid"
	CodeTooLarge Code = "request.too_large"
	CodeConflict Code = "request.conflict"

	CodeShellDenied    Code = "policy.shell_denied"
	CodeCommandDenied  Code = "policy.command_denied"
	CodeEnvDenied      Code = "policy.env_denied"
	CodePathDenied     Code = "policy.path_denied"
	CodeBlocked        Code = "policy.blocked"
	CodeNetworkDenied  Code = "policy.network_denied"
	CodeLimitExceeded  Code = "policy.limit_exceeded"
	CodeArtifactDenied Code = "policy.artifact_denied"
	CodeReadOnly       Code = "policy.read_only"
	CodeRateLimited    Code = "policy.rate_limited"

	CodeTimedOut                 Code = "run.timed_out"
	CodeCancelled                Code = "run.cancelled"
	CodeInterrupted              Code = "run.interrupted"
	CodeCommandNotFound          Code = "run.command_not_found"
	CodeCwdNotFound              Code = "run.cwd_not_found"
	CodeSpawnFailed              Code = "run.spawn_failed"
	CodeSnapshotFailed           Code = "run.snapshot_failed"
	CodeArtifactCollectionFailed Code = "run.artifact_collection_failed"

	CodeBackendUnavailable Code = "backend.unavailable"
	CodeQueueFull          Code = "queue.full"
	CodeQuotaExceeded      Code = "workspace.quota_exceeded"
	CodeNotFound           Code = "not_found"
	CodeUnauthorized       Code = "unauthorized"
	// CodeReplyTooLarge is for a call that has taken effect, and whose reply was dropped.
	CodeReplyTooLarge Code = "reply.too_large"
	// CodeStoreFailed is for a full or read-only disk, and for a damaged file of the store.
	CodeStoreFailed Code = "store.failed"
	// CodeInternal is any other fault of the runner or its host.
	CodeInternal Code = "internal"
)

// IsPolicy reports whether it is a refusal by policy.
func (c Code) IsPolicy() bool { return strings.HasPrefix(string(c), "policy.") }

// An Error is the runner's account of what went wrong, in a result or in place of one.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// Details name the things concerned, such as "field" or "argv0".
	Details map[string]string `json:"details"`
	// Hint says what to change.
	Hint string `json:"hint,omitzero"`
}

func (e *Error) Error() string { return e.Message }

// CodeOf returns the code of the *Error in err's chain, or "" if there is none.
func CodeOf(err error) Code {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return ""
}
