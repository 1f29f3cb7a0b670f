package rpc

import (
	"errors"
	"strings"
)

// A Code classifies an Error. Programs should test the code, because messages may change.
type Code string

// The error codes.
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
	CodeImageDenied    Code = "policy.image_denied"
	CodeUserDenied     Code = "policy.user_denied"
	CodeReadOnly       Code = "policy.read_only"
	CodeRateLimited    Code = "policy.rate_limited"

	CodeTimedOut                 Code = "run.timed_out"
	CodeCancelled                Code = "run.cancelled"
	CodeInterrupted              Code = "run.interrupted"
	CodeCommandNotFound          Code = "run.command_not_found"
	CodeCwdNotFound              Code = "run.cwd_not_found"
	CodeUserNotFound             Code = "run.user_not_found"
	CodeSpawnFailed              Code = "run.spawn_failed"
	CodeSnapshotFailed           Code = "run.snapshot_failed"
	CodeArtifactCollectionFailed Code = "run.artifact_collection_failed"

	// CodeBuildFailed means that a step of a Dockerfile has failed. Its details have the line, and for a RUN the job.
	CodeBuildFailed        Code = "image.build_failed"
	CodeImageQuotaExceeded Code = "image.quota_exceeded"

	CodeBackendUnavailable Code = "backend.unavailable"
	CodeQueueFull          Code = "queue.full"
	CodeQuotaExceeded      Code = "workspace.quota_exceeded"
	CodeNotFound           Code = "not_found"
	CodeUnauthorized       Code = "unauthorized"
	// CodeReplyTooLarge means that the call took effect, but its reply was too large to send.
	CodeReplyTooLarge Code = "reply.too_large"
	// CodeStoreFailed means that the store's disk is full or read-only, or that one of its files is damaged.
	CodeStoreFailed Code = "store.failed"
	// CodeInternal covers every other failure of the runner or its host.
	CodeInternal Code = "internal"
)

// IsPolicy reports whether c is a denial by policy.
func (c Code) IsPolicy() bool { return strings.HasPrefix(string(c), "policy.") }

// An Error is the runner's description of a failure. It is returned by a call, or is part of a job's result.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// Details identify what the error is about, under keys such as "field" and "argv0".
	Details map[string]string `json:"details"`
	// Hint, if set, tells a person how to fix the problem.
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
