# Code generated from rpc.discover by `make generate-python`. DO NOT EDIT.
"""The exceptions, with one class for each error code. docs/jobs.md says what each code means."""

from ._exceptions import CommandFailedError, DisconnectedError, Error, ProtocolError, RunnerError, UnreachableError

__all__ = [
    "BackendUnavailableError",
    "CommandFailedError",
    "DisconnectedError",
    "Error",
    "ImageBuildFailedError",
    "ImageError",
    "ImageQuotaExceededError",
    "InternalError",
    "NotFoundError",
    "PolicyArtifactDeniedError",
    "PolicyBlockedError",
    "PolicyCommandDeniedError",
    "PolicyEnvDeniedError",
    "PolicyError",
    "PolicyImageDeniedError",
    "PolicyLimitExceededError",
    "PolicyNetworkDeniedError",
    "PolicyPathDeniedError",
    "PolicyRateLimitedError",
    "PolicyReadOnlyError",
    "PolicyShellDeniedError",
    "PolicyUserDeniedError",
    "ProtocolError",
    "QueueFullError",
    "ReplyTooLargeError",
    "RequestConflictError",
    "RequestError",
    "RequestInvalidError",
    "RequestTooLargeError",
    "RunArtifactCollectionFailedError",
    "RunCancelledError",
    "RunCommandNotFoundError",
    "RunCwdNotFoundError",
    "RunError",
    "RunInterruptedError",
    "RunSnapshotFailedError",
    "RunSpawnFailedError",
    "RunTimedOutError",
    "RunUserNotFoundError",
    "RunnerError",
    "StoreFailedError",
    "UnauthorizedError",
    "UnreachableError",
    "WorkspaceQuotaExceededError",
]


class RequestError(RunnerError, code="request"):
    """Any code that starts with `request.`."""


class PolicyError(RunnerError, code="policy"):
    """Any code that starts with `policy.`."""


class RunError(RunnerError, code="run"):
    """Any code that starts with `run.`."""


class ImageError(RunnerError, code="image"):
    """Any code that starts with `image.`."""


class RequestInvalidError(RequestError, code="request.invalid"):
    """The code `request.invalid`."""


class RequestTooLargeError(RequestError, code="request.too_large"):
    """The code `request.too_large`."""


class RequestConflictError(RequestError, code="request.conflict"):
    """The code `request.conflict`."""


class PolicyShellDeniedError(PolicyError, code="policy.shell_denied"):
    """The code `policy.shell_denied`."""


class PolicyCommandDeniedError(PolicyError, code="policy.command_denied"):
    """The code `policy.command_denied`."""


class PolicyEnvDeniedError(PolicyError, code="policy.env_denied"):
    """The code `policy.env_denied`."""


class PolicyPathDeniedError(PolicyError, code="policy.path_denied"):
    """The code `policy.path_denied`."""


class PolicyBlockedError(PolicyError, code="policy.blocked"):
    """The code `policy.blocked`."""


class PolicyNetworkDeniedError(PolicyError, code="policy.network_denied"):
    """The code `policy.network_denied`."""


class PolicyLimitExceededError(PolicyError, code="policy.limit_exceeded"):
    """The code `policy.limit_exceeded`."""


class PolicyArtifactDeniedError(PolicyError, code="policy.artifact_denied"):
    """The code `policy.artifact_denied`."""


class PolicyImageDeniedError(PolicyError, code="policy.image_denied"):
    """The code `policy.image_denied`."""


class PolicyUserDeniedError(PolicyError, code="policy.user_denied"):
    """The code `policy.user_denied`."""


class PolicyReadOnlyError(PolicyError, code="policy.read_only"):
    """The code `policy.read_only`."""


class PolicyRateLimitedError(PolicyError, code="policy.rate_limited"):
    """The code `policy.rate_limited`."""


class RunTimedOutError(RunError, code="run.timed_out"):
    """The code `run.timed_out`."""


class RunCancelledError(RunError, code="run.cancelled"):
    """The code `run.cancelled`."""


class RunInterruptedError(RunError, code="run.interrupted"):
    """The code `run.interrupted`."""


class RunCommandNotFoundError(RunError, code="run.command_not_found"):
    """The code `run.command_not_found`."""


class RunCwdNotFoundError(RunError, code="run.cwd_not_found"):
    """The code `run.cwd_not_found`."""


class RunUserNotFoundError(RunError, code="run.user_not_found"):
    """The code `run.user_not_found`."""


class RunSpawnFailedError(RunError, code="run.spawn_failed"):
    """The code `run.spawn_failed`."""


class RunSnapshotFailedError(RunError, code="run.snapshot_failed"):
    """The code `run.snapshot_failed`."""


class RunArtifactCollectionFailedError(RunError, code="run.artifact_collection_failed"):
    """The code `run.artifact_collection_failed`."""


class ImageBuildFailedError(ImageError, code="image.build_failed"):
    """The code `image.build_failed`."""


class ImageQuotaExceededError(ImageError, code="image.quota_exceeded"):
    """The code `image.quota_exceeded`."""


class BackendUnavailableError(RunnerError, code="backend.unavailable"):
    """The code `backend.unavailable`."""


class QueueFullError(RunnerError, code="queue.full"):
    """The code `queue.full`."""


class WorkspaceQuotaExceededError(RunnerError, code="workspace.quota_exceeded"):
    """The code `workspace.quota_exceeded`."""


class NotFoundError(RunnerError, code="not_found"):
    """The code `not_found`."""


class UnauthorizedError(RunnerError, code="unauthorized"):
    """The code `unauthorized`."""


class ReplyTooLargeError(RunnerError, code="reply.too_large"):
    """The code `reply.too_large`."""


class StoreFailedError(RunnerError, code="store.failed"):
    """The code `store.failed`."""


class InternalError(RunnerError, code="internal"):
    """The code `internal`."""
