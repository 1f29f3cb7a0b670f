# Code generated from rpc.discover by `make generate-python`. DO NOT EDIT.
"""The parameters, results and events of the API. docs/api.md says what each field means.

A field that is None is not sent. A newer daemon may answer with a value that a Literal here lacks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias, TypedDict

from ._outcome import JobOutcome

Action: TypeAlias = Literal["allow", "deny"]
BackendKind: TypeAlias = Literal["local_process", "container", "firecracker"]
ChangeKind: TypeAlias = Literal["added", "modified", "deleted"]
Code: TypeAlias = Literal[
    "request.invalid",
    "request.too_large",
    "request.conflict",
    "policy.shell_denied",
    "policy.command_denied",
    "policy.env_denied",
    "policy.path_denied",
    "policy.blocked",
    "policy.network_denied",
    "policy.limit_exceeded",
    "policy.artifact_denied",
    "policy.image_denied",
    "policy.user_denied",
    "policy.read_only",
    "policy.rate_limited",
    "run.timed_out",
    "run.cancelled",
    "run.interrupted",
    "run.command_not_found",
    "run.cwd_not_found",
    "run.user_not_found",
    "run.spawn_failed",
    "run.snapshot_failed",
    "run.artifact_collection_failed",
    "image.build_failed",
    "image.quota_exceeded",
    "backend.unavailable",
    "queue.full",
    "workspace.quota_exceeded",
    "not_found",
    "unauthorized",
    "reply.too_large",
    "store.failed",
    "internal",
]
DefaultExcludes: TypeAlias = Literal["all", "secrets"]
Door: TypeAlias = Literal["socket", "embedded", "mcp", "http", "e2b", "schedule", "agent"]
ExpiryAction: TypeAlias = Literal["delete", "pause", "stop"]
FileEventKind: TypeAlias = Literal["watching", "created", "modified", "attributes", "removed", "overflow"]
FileKind: TypeAlias = Literal["file", "executable", "symlink", "directory", "special"]
ImageOrigin: TypeAlias = Literal["built", "imported", "pulled"]
IsolationKey: TypeAlias = Literal["filesystem", "network", "memory", "cpu", "processes", "disk", "syscalls"]
KeyKind: TypeAlias = Literal["server", "public", "e2b"]
LimitName: TypeAlias = Literal["memory", "processes", "cpu_time", "disk"]
Network: TypeAlias = Literal["disabled", "allowlist", "enabled"]
Outcome: TypeAlias = Literal["allow", "deny", "ended"]
SandboxState: TypeAlias = Literal["running", "paused", "stopped"]
ScheduleRunStatus: TypeAlias = Literal[
    "queued", "running", "succeeded", "failed", "policy_denied", "cancelled", "interrupted", "missed", "skipped"
]
ScheduleState: TypeAlias = Literal["active", "paused", "disabled"]
SnapshotStrategy: TypeAlias = Literal["copy", "live"]
Source: TypeAlias = Literal["local_path", "inline", "none", "workspace"]
Status: TypeAlias = Literal[
    "queued",
    "running",
    "completed",
    "policy_denied",
    "timed_out",
    "cancelled",
    "setup_failed",
    "backend_unavailable",
    "interrupted",
]
StopCause: TypeAlias = Literal["requested", "expired", "restored", "shutdown", "crash", "lost", "policy", "revoked"]
OutputStream: TypeAlias = Literal["stdout", "stderr"]
TimingKind: TypeAlias = Literal["cron", "every", "at"]
WritePolicy: TypeAlias = Literal["workspace_only", "read_only"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Artifact:
    path: str
    kind: FileKind
    size_bytes: int
    sha256: str
    storage_uri: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ArtifactList:
    job_id: str
    artifacts: list[Artifact]


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditEntry:
    time: datetime
    caller: str
    door: Door
    address: str | None = None
    action: str
    outcome: Outcome
    job_id: str | None = None
    workspace: str | None = None
    sandbox: str | None = None
    command: list[str] = field(default_factory=list)
    subject: str | None = None
    status: Status | None = None
    exit_code: int | None = None
    code: Code | None = None
    message: str | None = None
    denied_hosts: list[str] = field(default_factory=list)
    policy_version: str | None = None
    trace: dict[str, Any] | None = None
    truncated: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditList:
    entries: list[AuditEntry]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    kind: BackendKind | None = None
    profile: str | None = None
    image: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendInfo:
    kind: BackendKind
    available: bool
    isolation: Isolation | None = None
    profiles: list[str] = field(default_factory=list)
    image: str | None = None
    problems: list[ErrorInfo]


@dataclass(frozen=True, slots=True, kw_only=True)
class BuildStep:
    line: int
    cached: bool = False
    job_id: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    path: str
    kind: ChangeKind


@dataclass(frozen=True, slots=True, kw_only=True)
class ChangeSet:
    source: str | None = None
    files: list[FileChange]
    directories: list[FileChange] = field(default_factory=list)
    moved: list[Move] = field(default_factory=list)
    left_out: int
    left_out_paths: list[str]
    incomplete: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    checkpoint: str
    created_at: datetime
    entries: int
    size_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    data: bytes = field(metadata={"json": "base64"})
    eof: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Command:
    argv: list[str] | None = None
    shell: str | None = None
    login: bool | None = None
    cwd: str | None = None
    user: str | None = None
    env: Mapping[str, str] | None = None
    stdin: str | None = None
    stdin_data: bytes | None = field(default=None, metadata={"json": "stdin_base64"})
    interactive: bool | None = None
    tty: bool | None = None
    rows: int | None = None
    cols: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class CommandSummary:
    argv: list[str]
    cwd: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Conflict:
    path: str
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Connections:
    host: str
    port: int
    count: int
    bytes: int
    sent_bytes: int
    error: str | None = None
    hint: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Diff:
    patch: str
    moved: list[Move] = field(default_factory=list)
    left_out: int
    left_out_paths: list[str]
    incomplete: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class DiskError:
    at: datetime
    repaired: bool
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Environment:
    path: list[str] | None = None
    variables: Mapping[str, str] | None = None
    home: str | None = None
    links: Mapping[str, str] | None = None
    files: Mapping[str, str] | None = None
    authorities: str | None = None
    git: GitSettings | None = None
    umask: str | None = None
    cache: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ErrorInfo:
    code: Code
    message: str
    details: dict[str, str]
    hint: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Executable:
    sha256: str | None = None
    allow_args: list[str] | None = None
    deny_args: list[str] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class BinaryFile:
    data: bytes = field(metadata={"json": "base64"})
    executable: bool | None = None


File: TypeAlias = str | bytes | BinaryFile


@dataclass(frozen=True, slots=True, kw_only=True)
class FileChange:
    path: str
    path_data: bytes | None = field(default=None, metadata={"json": "path_base64"})
    before: FileState | None
    after: FileState | None


@dataclass(frozen=True, slots=True, kw_only=True)
class FileContent:
    content: str | None = None
    data: bytes | None = field(default=None, metadata={"json": "base64"})
    size_bytes: int
    next_offset: int
    eof: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class FileDetails:
    absolute_path: str
    owner: str
    group: str
    stat_size: int
    attributes: dict[str, str] | None = None
    leads_to: LinkEnd | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class FileEvent:
    kind: FileEventKind
    path: str
    directory: bool = False
    moved: bool = False
    notice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class FileInfo:
    path: str
    kind: FileKind
    size_bytes: int
    modified_at: datetime
    mode: str | None = None
    target: str | None = None
    details: FileDetails | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class FileList:
    entries: list[FileInfo]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class FileState:
    kind: FileKind
    size_bytes: int
    sha256: str
    mode: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class GCResult:
    deleted_runs: int
    freed_bytes: int
    kept_runs: int
    kept_bytes: int
    purged_runs: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Gap:
    offset: int
    bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class GitSettings:
    config: str | None = None
    ignore: str | None = None
    attributes: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class GrepResult:
    matches: list[Match]
    truncated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageBuild:
    digest: str
    names: list[str]
    origin: ImageOrigin
    size_bytes: int
    created_at: datetime
    steps: list[BuildStep]
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageInfo:
    digest: str
    names: list[str]
    origin: ImageOrigin
    size_bytes: int
    created_at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageList:
    images: list[ImageInfo]
    used_bytes: int
    quota_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageRemoval:
    removed: list[str]
    untagged: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Isolation:
    filesystem: str
    network: str
    memory: str
    cpu: str
    processes: str
    disk: str
    syscalls: str


@dataclass(frozen=True, slots=True, kw_only=True)
class JobList:
    jobs: list[JobSummary]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class JobSummary:
    job_id: str
    status: Status
    backend: BackendKind
    created_at: datetime
    duration_ms: int
    exit_code: int | None
    signal: str | None
    command: CommandSummary
    sandbox_id: str | None = None
    caller: str | None = None
    key: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Key:
    id: str
    name: str | None = None
    kind: KeyKind | None = None
    roots: list[str] = field(default_factory=list)
    workspace: str | None = None
    owner: str | None = None
    created_at: datetime
    revoked_at: datetime | None


@dataclass(frozen=True, slots=True, kw_only=True)
class KeyList:
    keys: list[Key]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    timeout_ms: int | None = None
    max_stdout_bytes: int | None = None
    max_stderr_bytes: int | None = None
    max_artifact_bytes: int | None = None
    max_artifact_file_bytes: int | None = None
    max_artifact_count: int | None = None
    max_run_record_bytes: int | None = None
    memory_mb: int | None = None
    cpu_count: int | None = None
    max_processes: int | None = None
    max_open_files: int | None = None
    disk_mb: int | None = None
    cpu_time_ms: int | None = None
    address_space_mb: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class LimitsInfo:
    defaults: Limits
    ceilings: Limits


@dataclass(frozen=True, slots=True, kw_only=True)
class LinkEnd:
    path: str
    kind: FileKind
    mode: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Match:
    path: str
    line: int
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Mount:
    source: str
    target: str | None = None
    writable: bool | None = None
    private_writes: bool | None = None
    hidden: list[str] | None = None
    optional: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Move:
    path: str
    path_data: bytes | None = field(default=None, metadata={"json": "path_base64"})
    before: FileState | None
    after: FileState | None
    to: str


@dataclass(frozen=True, slots=True, kw_only=True)
class NetworkPolicy:
    network: Network | None = None
    allowed_hosts: list[str] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class NetworkReport:
    allowed: list[Connections]
    denied: list[Connections]
    truncated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class NewKey:
    id: str
    name: str | None = None
    kind: KeyKind | None = None
    roots: list[str] = field(default_factory=list)
    workspace: str | None = None
    owner: str | None = None
    created_at: datetime
    revoked_at: datetime | None
    key: str = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    text: str
    truncated: bool
    sha256: str
    total_bytes: int
    gap: Gap | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputCaps:
    max_stdout_bytes: int | None = None
    max_stderr_bytes: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputChunk:
    job_id: str
    stream: OutputStream
    offset: int
    data: bytes = field(metadata={"json": "base64"})


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    screen: bool | None = None
    allowed_commands: list[str] | None = None
    executables: Mapping[str, Executable] | None = None
    allow_shell: bool | None = None
    allowed_env: list[str] | None = None
    network: Network | None = None
    allowed_hosts: list[str] | None = None
    require: list[IsolationKey] | None = None
    write_policy: WritePolicy | None = None
    artifact_globs: list[str] | None = None
    artifact_deny_globs: list[str] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class PolicyDecision:
    action: Action
    policy_version: str
    messages: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    step: str
    done: int = 0
    total: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class PublishedPort:
    port: int
    address: str


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueInfo:
    capacity: int
    max_concurrent: int
    queued: int
    running: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    hash_version: int
    request_sha256: str
    workspace_snapshot_sha256: str
    result_sha256: str
    of: str | None = None
    matches: bool | None = None
    differences: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Repository:
    work_tree: str
    has_commits: bool = False
    followed: str | None = None
    large_files: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunJobRequest:
    job_id: str | None = None
    trace: Mapping[str, Any] | None = None
    workspace: WorkspaceSpec | None = None
    mounts: list[Mount] | None = None
    environment: Environment | None = None
    command: Command
    policy: Policy | None = None
    secrets: list[Secret] | None = None
    limits: Limits | None = None
    backend: Backend | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class RunJobResult(JobOutcome):
    job_id: str
    status: Status
    backend: BackendKind
    image: str | None = None
    exec_in: str | None = None
    sandbox_id: str | None = None
    pid: int = 0
    notice: str | None = None
    exit_code: int | None
    signal: str | None
    error: ErrorInfo | None = None
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    duration_ms: int
    command: CommandSummary
    trace: dict[str, Any] | None = None
    stdout: Output
    stderr: Output
    artifacts: list[Artifact]
    skipped_artifacts: list[SkippedArtifact]
    changes: list[Change]
    changes_truncated: bool
    excluded: list[str]
    withheld: list[str] = field(default_factory=list)
    killed_processes: int
    network: NetworkReport
    usage: Usage
    limits_hit: list[LimitName]
    isolation: Isolation
    replay: Replay
    policy_decision: PolicyDecision


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxCheckpoint:
    checkpoint: str
    name: str | None = None
    sandbox_id: str
    created_at: datetime
    memory: bool
    backend: BackendKind
    image: str | None = None
    size_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxCheckpointList:
    checkpoints: list[SandboxCheckpoint]
    next_cursor: str | None = None
    used_bytes: int
    quota_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxDone:
    notice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxFileContent:
    content: str | None = None
    data: bytes | None = field(default=None, metadata={"json": "base64"})
    size_bytes: int
    next_offset: int
    eof: bool
    notice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxFileInfo:
    path: str
    kind: FileKind
    size_bytes: int
    modified_at: datetime
    mode: str | None = None
    target: str | None = None
    details: FileDetails | None = None
    real_path: str
    uid: int
    gid: int
    links: int
    notice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxFileList:
    entries: list[FileInfo]
    next_cursor: str | None = None
    notice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxForks:
    sandboxes: list[SandboxInfo]
    memory: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxGrepResult:
    matches: list[Match]
    truncated: bool
    notice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxInfo:
    id: str
    state: SandboxState
    stop_cause: StopCause | None = None
    created_at: datetime
    expires_at: datetime | None = None
    backend: Backend | None = None
    workspace: WorkspaceSpec | None = None
    mounts: list[Mount] = field(default_factory=list)
    environment: Environment | None = None
    env: dict[str, str] | None = None
    cwd: str | None = None
    user: str | None = None
    policy: Policy | None = None
    limits: Limits | None = None
    secrets: list[Secret] = field(default_factory=list)
    metadata: dict[str, str] | None = None
    idle_ms: int | None = None
    lifetime_ms: int | None = None
    on_expiry: ExpiryAction | None = None
    manual_resume: bool = False
    privileged_files: bool = False
    image: str | None = None
    withheld: list[str] = field(default_factory=list)
    always_screened: bool = False
    isolation: Isolation
    ports: list[PublishedPort]
    usage: SandboxUsage
    network: NetworkReport
    notice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxList:
    sandboxes: list[SandboxInfo]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxLoad:
    cpu_ms: int
    memory_bytes: int
    disk_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxProcess:
    job_id: str
    pid: int = 0
    command: CommandSummary
    env: dict[str, str] | None = None
    tty: bool = False
    trace: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxProcessList:
    processes: list[SandboxProcess]


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxUsage:
    cpu_ms: int
    max_memory_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    id: str | None = None
    schedule: Timing
    workspace: str
    command: str | None = None
    cwd: str | None = None
    agent: str | None = None
    prompt: str | None = None
    timeout_ms: int | None = None
    catch_up: bool | None = None
    created_at: datetime
    state: ScheduleState
    next_run_at: datetime | None
    last_run: ScheduleRun | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleList:
    schedules: list[Schedule]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleRun:
    status: ScheduleRunStatus
    slot: datetime
    manual: bool
    slots: int
    started_at: datetime | None
    duration_ms: int
    attempts: int
    job_ids: list[str]
    exit_code: int | None
    signal: str | None
    error: ErrorInfo | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleRuns:
    runs: list[ScheduleRun]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Secret:
    env: str
    value: str | None = field(default=None, repr=False)
    hosts: list[str] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SkippedArtifact:
    path: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Started:
    job_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Submission:
    job_id: str
    status: Status


@dataclass(frozen=True, slots=True, kw_only=True)
class SyncResult:
    changed: list[str] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class SystemInfo:
    version: str
    helper: bool
    limits: LimitsInfo
    queue: QueueInfo
    backends: list[BackendInfo]


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    kind: TimingKind | None = None
    expr: str | None = None
    tz: str | None = None
    every_ms: int | None = None
    at: datetime | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Transfer:
    bytes: int
    file: FileInfo | None = None
    notice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    cpu_ms: int
    max_memory_bytes: int
    queued_ms: int
    setup_ms: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Validation:
    request: RunJobRequest | None
    policy_decision: PolicyDecision
    error: ErrorInfo | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkspaceSpec:
    source: Source | None = None
    id: str | None = None
    path: str | None = None
    own_path: str | None = None
    files: Mapping[str, File] | None = None
    snapshot_strategy: SnapshotStrategy | None = None
    since: str | None = None
    include: list[str] | None = None
    exclude: list[str] | None = None
    default_excludes: DefaultExcludes | None = None
    allow_secret_paths: list[str] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkspaceChanges:
    source: str | None = None
    files: list[FileChange]
    directories: list[FileChange] = field(default_factory=list)
    moved: list[Move] = field(default_factory=list)
    left_out: int
    left_out_paths: list[str]
    incomplete: str | None = None
    snapshot: str
    applied: list[FileChange] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    repositories: list[Repository] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkspaceInfo:
    id: str
    created_at: datetime
    from_: str | None = field(default=None, metadata={"json": "from"})
    policy: Policy | None = None
    limits: Limits | None = None
    backend: Backend | None = None
    env: dict[str, str] | None = None
    quota_mb: int | None = None
    git_name: str | None = None
    git_email: str | None = None
    git: GitSettings | None = None
    follow: bool | None = None
    ssh_known_hosts: str | None = None
    withheld: list[str] = field(default_factory=list)
    used_bytes: int
    quota: str
    ssh_public_key: str | None = None
    checkpoints: list[Checkpoint]
    disk_error: DiskError | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkspaceList:
    workspaces: list[WorkspaceSummary]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkspaceSummary:
    id: str
    created_at: datetime
    from_: str | None = field(default=None, metadata={"json": "from"})
    policy: Policy | None = None
    limits: Limits | None = None
    backend: Backend | None = None
    env: dict[str, str] | None = None
    quota_mb: int | None = None
    git_name: str | None = None
    git_email: str | None = None
    git: GitSettings | None = None
    follow: bool | None = None
    ssh_known_hosts: str | None = None


class JobOptions(TypedDict, total=False):
    job_id: str | None
    trace: Mapping[str, Any] | None
    workspace: WorkspaceSpec | None
    mounts: list[Mount] | None
    environment: Environment | None
    policy: Policy | None
    secrets: list[Secret] | None
    limits: Limits | None
    backend: Backend | None


class SandboxOptions(TypedDict, total=False):
    id: str | None
    backend: Backend | None
    workspace: WorkspaceSpec | None
    mounts: list[Mount] | None
    environment: Environment | None
    env: Mapping[str, str] | None
    cwd: str | None
    user: str | None
    policy: Policy | None
    limits: Limits | None
    secrets: list[Secret] | None
    metadata: Mapping[str, str] | None
    idle_ms: int | None
    lifetime_ms: int | None
    on_expiry: ExpiryAction | None
    manual_resume: bool | None
    privileged_files: bool | None
    checkpoint: str | None


class WorkspaceOptions(TypedDict, total=False):
    id: str | None
    policy: Policy | None
    limits: Limits | None
    backend: Backend | None
    env: Mapping[str, str] | None
    quota_mb: int | None
    git_name: str | None
    git_email: str | None
    git: GitSettings | None
    follow: bool | None
    ssh_known_hosts: str | None
    ssh_key: str | None
    from_: str | None
    include: list[str] | None
    exclude: list[str] | None
    allow_secret_paths: list[str] | None
