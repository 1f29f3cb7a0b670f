# Code generated from _async/methods.py by `make generate-python`. DO NOT EDIT.
"""Each method of the API: once under its own name, and once more for the handle of what it acts on."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Mapping
from datetime import datetime
from types import NoneType
from typing import Any

from .. import types
from .stream import Stream
from .system import Source
from .transport import Transport


class MethodGroup:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport


class Handle:
    def __init__(self, client: MethodTable, id: str) -> None:
        """Make the handle for an id. That makes no call."""
        self.id = id
        self.socket = client._transport.path
        self._client = client
        self._transport = client._transport

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"


class AuditMethods(MethodGroup):
    def list(
        self,
        *,
        caller: str | None = None,
        door: types.Door | None = None,
        outcome: types.Outcome | None = None,
        code: types.Code | None = None,
        job_id: str | None = None,
        workspace: str | None = None,
        sandbox: str | None = None,
        since: datetime | None = None,
        contains: str | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> types.AuditList:
        """List the audit log, newest first: everyone's entries for the operator, and else the caller's own."""
        return self._transport.call(
            "audit.list",
            {
                "caller": caller,
                "door": door,
                "outcome": outcome,
                "code": code,
                "job_id": job_id,
                "workspace": workspace,
                "sandbox": sandbox,
                "since": since,
                "contains": contains,
                "limit": limit,
                "cursor": cursor,
            },
            types.AuditList,
        )

    def iter_entries(
        self,
        *,
        caller: str | None = None,
        door: types.Door | None = None,
        outcome: types.Outcome | None = None,
        code: types.Code | None = None,
        job_id: str | None = None,
        workspace: str | None = None,
        sandbox: str | None = None,
        since: datetime | None = None,
        contains: str | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Iterator[types.AuditEntry]:
        """Yield the entries on each page of `list`. The limit is that of one page."""
        while True:
            page = self.list(
                caller=caller,
                door=door,
                outcome=outcome,
                code=code,
                job_id=job_id,
                workspace=workspace,
                sandbox=sandbox,
                since=since,
                contains=contains,
                limit=limit,
                cursor=cursor,
            )
            yield from page.entries
            cursor = page.next_cursor
            if not cursor:
                return

    def report(
        self,
        action: str,
        *,
        workspace: str | None = None,
        command: builtins.list[str] | None = None,
        subject: str | None = None,
        code: types.Code | None = None,
        message: str | None = None,
    ) -> None:
        """Add what a client has refused or done by itself to the audit log."""
        self._transport.call(
            "audit.report",
            {
                "action": action,
                "workspace": workspace,
                "command": command,
                "subject": subject,
                "code": code,
                "message": message,
            },
            NoneType,
        )


class ImageMethods(MethodGroup):
    def build(
        self,
        name: str,
        path: str | None = None,
        *,
        other_names: builtins.list[str] | None = None,
        files: Mapping[str, types.File] | None = None,
        allow_secret_paths: builtins.list[str] | None = None,
        dockerfile: types.File | None = None,
        dockerignore: types.File | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        no_cache: bool | None = None,
        backend: types.Backend | None = None,
        policy: types.NetworkPolicy | None = None,
        secrets: builtins.list[types.Secret] | None = None,
        limits: types.Limits | None = None,
    ) -> types.ImageBuild:
        """Build an image of the caller's own from a Dockerfile. Hanging up cancels it."""
        return self._transport.call(
            "image.build",
            {
                "name": name,
                "other_names": other_names,
                "path": path,
                "files": files,
                "allow_secret_paths": allow_secret_paths,
                "dockerfile": dockerfile,
                "dockerignore": dockerignore,
                "args": args,
                "target": target,
                "no_cache": no_cache,
                "backend": backend,
                "policy": policy,
                "secrets": secrets,
                "limits": limits,
            },
            types.ImageBuild,
        )

    def build_stream(
        self,
        name: str,
        path: str | None = None,
        *,
        other_names: builtins.list[str] | None = None,
        files: Mapping[str, types.File] | None = None,
        allow_secret_paths: builtins.list[str] | None = None,
        dockerfile: types.File | None = None,
        dockerignore: types.File | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        no_cache: bool | None = None,
        backend: types.Backend | None = None,
        policy: types.NetworkPolicy | None = None,
        secrets: builtins.list[types.Secret] | None = None,
        limits: types.Limits | None = None,
    ) -> Stream[types.Progress | types.Started | types.OutputChunk, types.ImageBuild]:
        """Call `build`, and get its events before its result."""
        return self._transport.stream(
            "image.build",
            {
                "name": name,
                "other_names": other_names,
                "path": path,
                "files": files,
                "allow_secret_paths": allow_secret_paths,
                "dockerfile": dockerfile,
                "dockerignore": dockerignore,
                "args": args,
                "target": target,
                "no_cache": no_cache,
                "backend": backend,
                "policy": policy,
                "secrets": secrets,
                "limits": limits,
                "stream": True,
            },
            {"image.progress": types.Progress, "job.started": types.Started, "job.output": types.OutputChunk},
            types.ImageBuild,
        )

    def commit(self, checkpoint: str, name: str, *, other_names: builtins.list[str] | None = None) -> types.ImageInfo:
        """Make an image of the caller's own from the files of a sandbox's checkpoint."""
        return self._transport.call(
            "image.commit", {"checkpoint": checkpoint, "name": name, "other_names": other_names}, types.ImageInfo
        )

    def export(self, image: str) -> Stream[bytes, types.Transfer]:
        """Send an image as a tar of an OCI layout, in raw bytes before the result."""
        return self._transport.stream("image.export", {"image": image}, {}, types.Transfer)

    def list(self) -> types.ImageList:
        """List the images that the caller may use without a pull."""
        return self._transport.call("image.list", {}, types.ImageList)

    def pull(self, image: str) -> types.ImageInfo:
        """Pull an image from a registry that the operator allows, or what its tag has moved to."""
        return self._transport.call("image.pull", {"image": image}, types.ImageInfo)

    def pull_stream(self, image: str) -> Stream[types.Progress, types.ImageInfo]:
        """Call `pull`, and get its events before its result."""
        return self._transport.stream(
            "image.pull", {"image": image, "stream": True}, {"image.progress": types.Progress}, types.ImageInfo
        )

    def remove(self, *, image: str | None = None, unused: bool | None = None) -> types.ImageRemoval:
        """Remove images that the caller has built or pulled."""
        return self._transport.call("image.remove", {"image": image, "unused": unused}, types.ImageRemoval)


class JobMethods(MethodGroup):
    def artifacts(self, job_id: str) -> types.ArtifactList:
        """List a job's artifacts."""
        return self._transport.call("job.artifacts", {"job_id": job_id}, types.ArtifactList)

    def attach(
        self,
        job_id: str,
        *,
        stdout_offset: int | None = None,
        stderr_offset: int | None = None,
        no_wait: bool | None = None,
    ) -> Stream[types.OutputChunk, types.RunJobResult]:
        """Send a job's output as job.output notifications, then return its result."""
        return self._transport.stream(
            "job.attach",
            {"job_id": job_id, "stdout_offset": stdout_offset, "stderr_offset": stderr_offset, "no_wait": no_wait},
            {"job.output": types.OutputChunk},
            types.RunJobResult,
        )

    def cancel(self, job_id: str, *, caller: str | None = None) -> types.RunJobResult:
        """End a job and return its terminal result."""
        return self._transport.call("job.cancel", {"job_id": job_id, "caller": caller}, types.RunJobResult)

    def changes(self, job_id: str) -> types.ChangeSet:
        """Return a job's changes with the hashes before and after."""
        return self._transport.call("job.changes", {"job_id": job_id}, types.ChangeSet)

    def delete(self, job_id: str) -> None:
        """Remove the record of a job that has ended."""
        self._transport.call("job.delete", {"job_id": job_id}, NoneType)

    def diff(self, job_id: str) -> types.Diff:
        """Return a job's changes as a patch for git apply."""
        return self._transport.call("job.diff", {"job_id": job_id}, types.Diff)

    def exec(self, job_id: str, command: types.Command, *, timeout_ms: int | None = None) -> types.RunJobResult:
        """Run another command in a running job's sandbox, and return its result. Hanging up cancels it."""
        return self._transport.call(
            "job.exec", {"job_id": job_id, "command": command, "timeout_ms": timeout_ms}, types.RunJobResult
        )

    def exec_stream(
        self, job_id: str, command: types.Command, *, timeout_ms: int | None = None
    ) -> Stream[types.Started | types.OutputChunk, types.RunJobResult]:
        """Call `exec`, and get its events before its result."""
        return self._transport.stream(
            "job.exec",
            {"job_id": job_id, "command": command, "timeout_ms": timeout_ms, "stream": True},
            {"job.started": types.Started, "job.output": types.OutputChunk},
            types.RunJobResult,
        )

    def get(self, job_id: str) -> types.RunJobResult:
        """Return a job's result so far."""
        return self._transport.call("job.get", {"job_id": job_id}, types.RunJobResult)

    def input(
        self, job_id: str, *, data: bytes | None = None, eof: bool | None = None, offset: int | None = None
    ) -> None:
        """Write to the stdin of a job with command.interactive."""
        self._transport.call("job.input", {"job_id": job_id, "base64": data, "eof": eof, "offset": offset}, NoneType)

    def list(
        self,
        *,
        status: types.Status | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        caller: str | None = None,
        all: bool | None = None,
    ) -> types.JobList:
        """List jobs, newest first."""
        return self._transport.call(
            "job.list",
            {"status": status, "limit": limit, "cursor": cursor, "caller": caller, "all": all},
            types.JobList,
        )

    def iter_jobs(
        self,
        *,
        status: types.Status | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        caller: str | None = None,
        all: bool | None = None,
    ) -> Iterator[types.JobSummary]:
        """Yield the jobs on each page of `list`. The limit is that of one page."""
        while True:
            page = self.list(status=status, limit=limit, cursor=cursor, caller=caller, all=all)
            yield from page.jobs
            cursor = page.next_cursor
            if not cursor:
                return

    def publish(self, job_id: str, port: int, *, listen: str | None = None) -> types.PublishedPort:
        """Make a port of a job's sandbox appear on the host's loopback until the job ends, for its owner's uid
        alone."""
        return self._transport.call(
            "job.publish", {"job_id": job_id, "port": port, "listen": listen}, types.PublishedPort
        )

    def read_artifact(
        self, job_id: str, path: str, *, offset: int | None = None, length: int | None = None
    ) -> types.Chunk:
        """Read a part of an artifact."""
        return self._transport.call(
            "job.read_artifact", {"job_id": job_id, "path": path, "offset": offset, "length": length}, types.Chunk
        )

    def read_change(
        self, job_id: str, sha256: str, *, offset: int | None = None, length: int | None = None
    ) -> types.Chunk:
        """Read a part of a changed file's old or new content."""
        return self._transport.call(
            "job.read_change", {"job_id": job_id, "sha256": sha256, "offset": offset, "length": length}, types.Chunk
        )

    def replay(self, job_id: str, *, secrets: builtins.list[types.Secret] | None = None) -> types.RunJobResult:
        """Run a job again on its recorded input, and compare the results."""
        return self._transport.call("job.replay", {"job_id": job_id, "secrets": secrets}, types.RunJobResult)

    def resize(self, job_id: str, rows: int, cols: int) -> None:
        """Change the size of the terminal of a job with command.tty."""
        self._transport.call("job.resize", {"job_id": job_id, "rows": rows, "cols": cols}, NoneType)

    def run(self, request: types.RunJobRequest) -> types.RunJobResult:
        """Run a job and return its terminal result. Hanging up cancels it."""
        return self._transport.call("job.run", {"request": request}, types.RunJobResult)

    def run_stream(self, request: types.RunJobRequest) -> Stream[types.Started | types.OutputChunk, types.RunJobResult]:
        """Call `run`, and get its events before its result."""
        return self._transport.stream(
            "job.run",
            {"request": request, "stream": True},
            {"job.started": types.Started, "job.output": types.OutputChunk},
            types.RunJobResult,
        )

    def signal(self, job_id: str, signal: str) -> None:
        """Send a signal to the process group of a job's command."""
        self._transport.call("job.signal", {"job_id": job_id, "signal": signal}, NoneType)

    def submit(self, request: types.RunJobRequest) -> types.Submission:
        """Queue a job that outlives the connection. Returns once its snapshot is taken."""
        return self._transport.call("job.submit", {"request": request}, types.Submission)

    def validate(self, request: types.RunJobRequest) -> types.Validation:
        """Normalise a request and apply policy to it. Nothing runs."""
        return self._transport.call("job.validate", {"request": request}, types.Validation)

    def wait(self, job_id: str) -> types.RunJobResult:
        """Return a job's terminal result."""
        return self._transport.call("job.wait", {"job_id": job_id}, types.RunJobResult)


class KeyMethods(MethodGroup):
    def create(
        self,
        *,
        name: str | None = None,
        kind: types.KeyKind | None = None,
        roots: builtins.list[str] | None = None,
        workspace: str | None = None,
        owner: str | None = None,
    ) -> types.NewKey:
        """Make an API key for HTTP. Only this result has the key itself."""
        return self._transport.call(
            "key.create",
            {"name": name, "kind": kind, "roots": roots, "workspace": workspace, "owner": owner},
            types.NewKey,
        )

    def list(self, *, limit: int | None = None, cursor: str | None = None) -> types.KeyList:
        """List the API keys, by id."""
        return self._transport.call("key.list", {"limit": limit, "cursor": cursor}, types.KeyList)

    def iter_keys(self, *, limit: int | None = None, cursor: str | None = None) -> Iterator[types.Key]:
        """Yield the keys on each page of `list`. The limit is that of one page."""
        while True:
            page = self.list(limit=limit, cursor=cursor)
            yield from page.keys
            cursor = page.next_cursor
            if not cursor:
                return

    def revoke(self, id: str) -> types.Key:
        """Revoke an API key and the public keys to its workspaces, and end their calls and jobs."""
        return self._transport.call("key.revoke", {"id": id}, types.Key)


class RpcMethods(MethodGroup):
    def discover(self) -> dict[str, Any]:
        """Return the OpenRPC document of this API."""
        return self._transport.call("rpc.discover", {}, dict[str, Any])


class SandboxMethods(MethodGroup):
    def checkpoint(self, id: str, *, name: str | None = None, memory: bool | None = None) -> types.SandboxCheckpoint:
        """Save a sandbox's files, and a microVM's memory, as they are at one instant."""
        return self._transport.call(
            "sandbox.checkpoint", {"id": id, "name": name, "memory": memory}, types.SandboxCheckpoint
        )

    def checkpoints(
        self, id: str | None = None, *, limit: int | None = None, cursor: str | None = None
    ) -> types.SandboxCheckpointList:
        """List checkpoints of sandboxes, the oldest first."""
        return self._transport.call(
            "sandbox.checkpoints", {"id": id, "limit": limit, "cursor": cursor}, types.SandboxCheckpointList
        )

    def iter_checkpoints(
        self, id: str | None = None, *, limit: int | None = None, cursor: str | None = None
    ) -> Iterator[types.SandboxCheckpoint]:
        """Yield the checkpoints on each page of `checkpoints`. The limit is that of one page."""
        while True:
            page = self.checkpoints(id=id, limit=limit, cursor=cursor)
            yield from page.checkpoints
            cursor = page.next_cursor
            if not cursor:
                return

    def create(
        self,
        id: str | None = None,
        *,
        backend: types.Backend | None = None,
        workspace: types.WorkspaceSpec | None = None,
        mounts: builtins.list[types.Mount] | None = None,
        environment: types.Environment | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        policy: types.Policy | None = None,
        limits: types.Limits | None = None,
        secrets: builtins.list[types.Secret] | None = None,
        metadata: Mapping[str, str] | None = None,
        idle_ms: int | None = None,
        lifetime_ms: int | None = None,
        on_expiry: types.ExpiryAction | None = None,
        manual_resume: bool | None = None,
        privileged_files: bool | None = None,
        checkpoint: str | None = None,
    ) -> types.SandboxInfo:
        """Make a sandbox that lasts until it is deleted, and return once a command could run."""
        return self._transport.call(
            "sandbox.create",
            {
                "id": id,
                "backend": backend,
                "workspace": workspace,
                "mounts": mounts,
                "environment": environment,
                "env": env,
                "cwd": cwd,
                "user": user,
                "policy": policy,
                "limits": limits,
                "secrets": secrets,
                "metadata": metadata,
                "idle_ms": idle_ms,
                "lifetime_ms": lifetime_ms,
                "on_expiry": on_expiry,
                "manual_resume": manual_resume,
                "privileged_files": privileged_files,
                "checkpoint": checkpoint,
            },
            types.SandboxInfo,
        )

    def create_stream(
        self,
        id: str | None = None,
        *,
        backend: types.Backend | None = None,
        workspace: types.WorkspaceSpec | None = None,
        mounts: builtins.list[types.Mount] | None = None,
        environment: types.Environment | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        policy: types.Policy | None = None,
        limits: types.Limits | None = None,
        secrets: builtins.list[types.Secret] | None = None,
        metadata: Mapping[str, str] | None = None,
        idle_ms: int | None = None,
        lifetime_ms: int | None = None,
        on_expiry: types.ExpiryAction | None = None,
        manual_resume: bool | None = None,
        privileged_files: bool | None = None,
        checkpoint: str | None = None,
    ) -> Stream[types.Progress, types.SandboxInfo]:
        """Call `create`, and get its events before its result."""
        return self._transport.stream(
            "sandbox.create",
            {
                "id": id,
                "backend": backend,
                "workspace": workspace,
                "mounts": mounts,
                "environment": environment,
                "env": env,
                "cwd": cwd,
                "user": user,
                "policy": policy,
                "limits": limits,
                "secrets": secrets,
                "metadata": metadata,
                "idle_ms": idle_ms,
                "lifetime_ms": lifetime_ms,
                "on_expiry": on_expiry,
                "manual_resume": manual_resume,
                "privileged_files": privileged_files,
                "checkpoint": checkpoint,
                "stream": True,
            },
            {"image.progress": types.Progress},
            types.SandboxInfo,
        )

    def delete(self, id: str) -> None:
        """End a sandbox's processes, and remove it with its own files."""
        self._transport.call("sandbox.delete", {"id": id}, NoneType)

    def delete_checkpoint(self, id: str | None = None, *, checkpoint: str | None = None) -> None:
        """Remove a checkpoint of a sandbox."""
        self._transport.call("sandbox.delete_checkpoint", {"id": id, "checkpoint": checkpoint}, NoneType)

    def download(
        self, id: str, path: str, *, tar: bool | None = None, user: str | None = None
    ) -> Stream[bytes, types.Transfer]:
        """Send a file, or a tar archive of a path, as raw bytes before the result."""
        return self._transport.stream(
            "sandbox.download", {"id": id, "path": path, "tar": tar, "user": user}, {}, types.Transfer
        )

    def exec(
        self,
        id: str,
        command: types.Command,
        *,
        job_id: str | None = None,
        trace: Mapping[str, Any] | None = None,
        entrypoint: bool | None = None,
        timeout_ms: int | None = None,
        limits: types.OutputCaps | None = None,
        background: bool | None = None,
    ) -> types.RunJobResult:
        """Run a command in a sandbox, and return the job's result. Hanging up cancels it, unless it is in the
        background."""
        return self._transport.call(
            "sandbox.exec",
            {
                "id": id,
                "job_id": job_id,
                "trace": trace,
                "command": command,
                "entrypoint": entrypoint,
                "timeout_ms": timeout_ms,
                "limits": limits,
                "background": background,
            },
            types.RunJobResult,
        )

    def exec_stream(
        self,
        id: str,
        command: types.Command,
        *,
        job_id: str | None = None,
        trace: Mapping[str, Any] | None = None,
        entrypoint: bool | None = None,
        timeout_ms: int | None = None,
        limits: types.OutputCaps | None = None,
        background: bool | None = None,
    ) -> Stream[types.Started | types.OutputChunk, types.RunJobResult]:
        """Call `exec`, and get its events before its result."""
        return self._transport.stream(
            "sandbox.exec",
            {
                "id": id,
                "job_id": job_id,
                "trace": trace,
                "command": command,
                "entrypoint": entrypoint,
                "timeout_ms": timeout_ms,
                "limits": limits,
                "background": background,
                "stream": True,
            },
            {"job.started": types.Started, "job.output": types.OutputChunk},
            types.RunJobResult,
        )

    def files(
        self,
        id: str,
        path: str | None = None,
        *,
        recursive: bool | None = None,
        depth: int | None = None,
        details: bool | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        user: str | None = None,
    ) -> types.SandboxFileList:
        """List a sandbox's files."""
        return self._transport.call(
            "sandbox.files",
            {
                "id": id,
                "path": path,
                "recursive": recursive,
                "depth": depth,
                "details": details,
                "limit": limit,
                "cursor": cursor,
                "user": user,
            },
            types.SandboxFileList,
        )

    def iter_entries(
        self,
        id: str,
        path: str | None = None,
        *,
        recursive: bool | None = None,
        depth: int | None = None,
        details: bool | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        user: str | None = None,
    ) -> Iterator[types.FileInfo]:
        """Yield the entries on each page of `files`. The limit is that of one page."""
        while True:
            page = self.files(
                id=id,
                path=path,
                recursive=recursive,
                depth=depth,
                details=details,
                limit=limit,
                cursor=cursor,
                user=user,
            )
            yield from page.entries
            cursor = page.next_cursor
            if not cursor:
                return

    def fork(
        self, id: str, *, count: int | None = None, ids: builtins.list[str] | None = None, memory: bool | None = None
    ) -> types.SandboxForks:
        """Make sandboxes that start from what one has now."""
        return self._transport.call(
            "sandbox.fork", {"id": id, "count": count, "ids": ids, "memory": memory}, types.SandboxForks
        )

    def grep(
        self,
        id: str,
        pattern: str,
        path: str | None = None,
        *,
        fixed: bool | None = None,
        ignore_case: bool | None = None,
        include: builtins.list[str] | None = None,
        limit: int | None = None,
        user: str | None = None,
    ) -> types.SandboxGrepResult:
        """Search a sandbox's text files."""
        return self._transport.call(
            "sandbox.grep",
            {
                "id": id,
                "pattern": pattern,
                "fixed": fixed,
                "ignore_case": ignore_case,
                "path": path,
                "include": include,
                "limit": limit,
                "user": user,
            },
            types.SandboxGrepResult,
        )

    def info(self, id: str) -> types.SandboxInfo:
        """Describe a sandbox: its state, settings, usage, ports and network."""
        return self._transport.call("sandbox.info", {"id": id}, types.SandboxInfo)

    def list(
        self,
        *,
        state: types.SandboxState | None = None,
        metadata: Mapping[str, str] | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> types.SandboxList:
        """List sandboxes, by id."""
        return self._transport.call(
            "sandbox.list", {"state": state, "metadata": metadata, "limit": limit, "cursor": cursor}, types.SandboxList
        )

    def iter_sandboxes(
        self,
        *,
        state: types.SandboxState | None = None,
        metadata: Mapping[str, str] | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Iterator[types.SandboxInfo]:
        """Yield the sandboxes on each page of `list`. The limit is that of one page."""
        while True:
            page = self.list(state=state, metadata=metadata, limit=limit, cursor=cursor)
            yield from page.sandboxes
            cursor = page.next_cursor
            if not cursor:
                return

    def measure(self, id: str) -> types.SandboxLoad:
        """Say how much CPU time, memory and disk a running sandbox uses."""
        return self._transport.call("sandbox.measure", {"id": id}, types.SandboxLoad)

    def mkdir(self, id: str, path: str, *, mode: str | None = None, user: str | None = None) -> types.SandboxFileInfo:
        """Make a directory in a sandbox, and those above it."""
        return self._transport.call(
            "sandbox.mkdir", {"id": id, "path": path, "mode": mode, "user": user}, types.SandboxFileInfo
        )

    def move(self, id: str, path: str, to: str, *, user: str | None = None) -> types.SandboxFileInfo:
        """Give a sandbox's file or directory a new path."""
        return self._transport.call(
            "sandbox.move", {"id": id, "path": path, "to": to, "user": user}, types.SandboxFileInfo
        )

    def pause(self, id: str) -> types.SandboxInfo:
        """Stop a sandbox's processes where they are, until a call or a connection needs them."""
        return self._transport.call("sandbox.pause", {"id": id}, types.SandboxInfo)

    def processes(self, id: str) -> types.SandboxProcessList:
        """List the commands that are running in a sandbox, the oldest first."""
        return self._transport.call("sandbox.processes", {"id": id}, types.SandboxProcessList)

    def publish(self, id: str, port: int, *, listen: str | None = None) -> types.PublishedPort:
        """Make a port of a sandbox's loopback appear on the host's, for its owner's uid alone."""
        return self._transport.call("sandbox.publish", {"id": id, "port": port, "listen": listen}, types.PublishedPort)

    def read(
        self, id: str, path: str, *, offset: int | None = None, length: int | None = None, user: str | None = None
    ) -> types.SandboxFileContent:
        """Read a part of a sandbox's file."""
        return self._transport.call(
            "sandbox.read",
            {"id": id, "path": path, "offset": offset, "length": length, "user": user},
            types.SandboxFileContent,
        )

    def remove(
        self, id: str, path: str, *, recursive: bool | None = None, user: str | None = None
    ) -> types.SandboxDone:
        """Delete a file or directory of a sandbox."""
        return self._transport.call(
            "sandbox.remove", {"id": id, "path": path, "recursive": recursive, "user": user}, types.SandboxDone
        )

    def restore(self, id: str | None = None, *, checkpoint: str | None = None) -> types.SandboxInfo:
        """End a sandbox's processes, and put it back as a checkpoint has it."""
        return self._transport.call("sandbox.restore", {"id": id, "checkpoint": checkpoint}, types.SandboxInfo)

    def resume(self, id: str) -> types.SandboxInfo:
        """Let a paused sandbox's processes go on, or start one that is stopped."""
        return self._transport.call("sandbox.resume", {"id": id}, types.SandboxInfo)

    def stat(
        self, id: str, path: str | None = None, *, no_follow: bool | None = None, user: str | None = None
    ) -> types.SandboxFileInfo:
        """Describe a file or directory of a sandbox."""
        return self._transport.call(
            "sandbox.stat", {"id": id, "path": path, "no_follow": no_follow, "user": user}, types.SandboxFileInfo
        )

    def stop(self, id: str) -> types.SandboxInfo:
        """End a sandbox's processes, and keep its files."""
        return self._transport.call("sandbox.stop", {"id": id}, types.SandboxInfo)

    def unpublish(self, id: str, port: int, *, listen: str | None = None) -> types.PublishedPort:
        """Withdraw a published port, and cut its connections."""
        return self._transport.call(
            "sandbox.unpublish", {"id": id, "port": port, "listen": listen}, types.PublishedPort
        )

    def update(
        self,
        id: str,
        *,
        metadata: Mapping[str, str] | None = None,
        idle_ms: int | None = None,
        lifetime_ms: int | None = None,
        policy: types.NetworkPolicy | None = None,
        secrets: builtins.list[types.Secret] | None = None,
    ) -> types.SandboxInfo:
        """Replace those of a sandbox's settings that are given."""
        return self._transport.call(
            "sandbox.update",
            {
                "id": id,
                "metadata": metadata,
                "idle_ms": idle_ms,
                "lifetime_ms": lifetime_ms,
                "policy": policy,
                "secrets": secrets,
            },
            types.SandboxInfo,
        )

    def upload(
        self,
        id: str,
        path: str,
        source: Source,
        *,
        tar: bool | None = None,
        mode: str | None = None,
        attributes: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> types.Transfer:
        """Write a file, or unpack a tar archive, from raw bytes that follow the call."""
        return self._transport.call(
            "sandbox.upload",
            {"id": id, "path": path, "tar": tar, "mode": mode, "attributes": attributes, "user": user},
            types.Transfer,
            source,
        )

    def watch(
        self, id: str, path: str | None = None, *, recursive: bool | None = None, user: str | None = None
    ) -> Stream[types.FileEvent, types.SandboxDone]:
        """Send the changes in a sandbox's directory as notifications, until the caller hangs up."""
        return self._transport.stream(
            "sandbox.watch",
            {"id": id, "path": path, "recursive": recursive, "user": user},
            {"sandbox.event": types.FileEvent},
            types.SandboxDone,
        )

    def write(
        self,
        id: str,
        path: str,
        *,
        content: str | None = None,
        data: bytes | None = None,
        append: bool | None = None,
        mode: str | None = None,
        user: str | None = None,
    ) -> types.SandboxFileInfo:
        """Replace a sandbox's file or add to it, making the directories above it."""
        return self._transport.call(
            "sandbox.write",
            {"id": id, "path": path, "content": content, "base64": data, "append": append, "mode": mode, "user": user},
            types.SandboxFileInfo,
        )


class ScheduleMethods(MethodGroup):
    def add(
        self,
        schedule: types.Timing,
        workspace: str,
        id: str | None = None,
        *,
        command: str | None = None,
        cwd: str | None = None,
        agent: str | None = None,
        prompt: str | None = None,
        timeout_ms: int | None = None,
        catch_up: bool | None = None,
    ) -> types.Schedule:
        """Keep a command, or a prompt for an agent, to run in a workspace at set times."""
        return self._transport.call(
            "schedule.add",
            {
                "id": id,
                "schedule": schedule,
                "workspace": workspace,
                "command": command,
                "cwd": cwd,
                "agent": agent,
                "prompt": prompt,
                "timeout_ms": timeout_ms,
                "catch_up": catch_up,
            },
            types.Schedule,
        )

    def list(self, *, limit: int | None = None, cursor: str | None = None) -> types.ScheduleList:
        """List schedules by id, each with its next and its last run."""
        return self._transport.call("schedule.list", {"limit": limit, "cursor": cursor}, types.ScheduleList)

    def iter_schedules(self, *, limit: int | None = None, cursor: str | None = None) -> Iterator[types.Schedule]:
        """Yield the schedules on each page of `list`. The limit is that of one page."""
        while True:
            page = self.list(limit=limit, cursor=cursor)
            yield from page.schedules
            cursor = page.next_cursor
            if not cursor:
                return

    def pause(self, id: str) -> types.Schedule:
        """Keep a schedule from firing."""
        return self._transport.call("schedule.pause", {"id": id}, types.Schedule)

    def remove(self, id: str) -> None:
        """Delete a schedule, with its history."""
        self._transport.call("schedule.remove", {"id": id}, NoneType)

    def resume(self, id: str) -> types.Schedule:
        """Let a schedule fire again, from now on."""
        return self._transport.call("schedule.resume", {"id": id}, types.Schedule)

    def run(self, id: str) -> types.ScheduleRun:
        """Run a schedule now, and return that run when it has ended."""
        return self._transport.call("schedule.run", {"id": id}, types.ScheduleRun)

    def runs(self, id: str, *, limit: int | None = None, cursor: str | None = None) -> types.ScheduleRuns:
        """List a schedule's last runs, newest first."""
        return self._transport.call("schedule.runs", {"id": id, "limit": limit, "cursor": cursor}, types.ScheduleRuns)

    def iter_runs(self, id: str, *, limit: int | None = None, cursor: str | None = None) -> Iterator[types.ScheduleRun]:
        """Yield the runs on each page of `runs`. The limit is that of one page."""
        while True:
            page = self.runs(id=id, limit=limit, cursor=cursor)
            yield from page.runs
            cursor = page.next_cursor
            if not cursor:
                return


class SystemMethods(MethodGroup):
    def gc(
        self, *, max_age_ms: int | None = None, max_bytes: int | None = None, dry_run: bool | None = None
    ) -> types.GCResult:
        """Delete old runs: everyone's for the operator, and else the caller's own."""
        return self._transport.call(
            "system.gc", {"max_age_ms": max_age_ms, "max_bytes": max_bytes, "dry_run": dry_run}, types.GCResult
        )

    def info(self) -> types.SystemInfo:
        """Describe the runner: its version, limits and usable backends."""
        return self._transport.call("system.info", {}, types.SystemInfo)

    def metrics(self) -> types.Metrics:
        """Return the runner's metrics, in Prometheus's text format."""
        return self._transport.call("system.metrics", {}, types.Metrics)

    def reload(self) -> None:
        """Apply the configuration file anew, or keep the old one if it is wrong."""
        self._transport.call("system.reload", {}, NoneType)


class WorkspaceMethods(MethodGroup):
    def changes(self, id: str, *, ignored: builtins.list[str] | None = None) -> types.WorkspaceChanges:
        """Return how a workspace differs from the directory that it was copied from."""
        return self._transport.call("workspace.changes", {"id": id, "ignored": ignored}, types.WorkspaceChanges)

    def checkpoint(self, id: str, *, checkpoint: str | None = None) -> types.Checkpoint:
        """Record a workspace's files and $HOME as they are now."""
        return self._transport.call("workspace.checkpoint", {"id": id, "checkpoint": checkpoint}, types.Checkpoint)

    def clone(self, id: str, url: str, *, branch: str | None = None, token: str | None = None) -> types.RunJobResult:
        """Clone a repository into a workspace's repos/NAME, or pull it, and return the job's result."""
        return self._transport.call(
            "workspace.clone", {"id": id, "url": url, "branch": branch, "token": token}, types.RunJobResult
        )

    def create(
        self,
        id: str | None = None,
        *,
        policy: types.Policy | None = None,
        limits: types.Limits | None = None,
        backend: types.Backend | None = None,
        env: Mapping[str, str] | None = None,
        quota_mb: int | None = None,
        git_name: str | None = None,
        git_email: str | None = None,
        git: types.GitSettings | None = None,
        follow: bool | None = None,
        ssh_known_hosts: str | None = None,
        ssh_key: str | None = None,
        from_: str | None = None,
        include: builtins.list[str] | None = None,
        exclude: builtins.list[str] | None = None,
        allow_secret_paths: builtins.list[str] | None = None,
    ) -> types.WorkspaceInfo:
        """Make a persistent workspace: an empty one, or a copy of a directory."""
        return self._transport.call(
            "workspace.create",
            {
                "id": id,
                "policy": policy,
                "limits": limits,
                "backend": backend,
                "env": env,
                "quota_mb": quota_mb,
                "git_name": git_name,
                "git_email": git_email,
                "git": git,
                "follow": follow,
                "ssh_known_hosts": ssh_known_hosts,
                "ssh_key": ssh_key,
                "from": from_,
                "include": include,
                "exclude": exclude,
                "allow_secret_paths": allow_secret_paths,
            },
            types.WorkspaceInfo,
        )

    def delete(self, id: str) -> None:
        """Remove a workspace in which nothing runs, with its checkpoints."""
        self._transport.call("workspace.delete", {"id": id}, NoneType)

    def delete_checkpoint(self, id: str, *, checkpoint: str | None = None) -> None:
        """Remove a checkpoint."""
        self._transport.call("workspace.delete_checkpoint", {"id": id, "checkpoint": checkpoint}, NoneType)

    def diff(self, id: str, *, ignored: builtins.list[str] | None = None) -> types.Diff:
        """Return the same as a patch for git apply."""
        return self._transport.call("workspace.diff", {"id": id, "ignored": ignored}, types.Diff)

    def exec(
        self,
        id: str,
        command: str,
        *,
        cwd: str | None = None,
        timeout: float | None = None,
        policy: types.Policy | None = None,
        limits: types.Limits | None = None,
        backend: types.Backend | None = None,
        secrets: builtins.list[types.Secret] | None = None,
        trace: Mapping[str, Any] | None = None,
    ) -> types.RunJobResult:
        """Run a command string in a workspace, and return the job's result. Hanging up cancels it."""
        return self._transport.call(
            "workspace.exec",
            {
                "id": id,
                "command": command,
                "cwd": cwd,
                "timeout": timeout,
                "policy": policy,
                "limits": limits,
                "backend": backend,
                "secrets": secrets,
                "trace": trace,
            },
            types.RunJobResult,
        )

    def exec_stream(
        self,
        id: str,
        command: str,
        *,
        cwd: str | None = None,
        timeout: float | None = None,
        policy: types.Policy | None = None,
        limits: types.Limits | None = None,
        backend: types.Backend | None = None,
        secrets: builtins.list[types.Secret] | None = None,
        trace: Mapping[str, Any] | None = None,
    ) -> Stream[types.Started | types.OutputChunk, types.RunJobResult]:
        """Call `exec`, and get its events before its result."""
        return self._transport.stream(
            "workspace.exec",
            {
                "id": id,
                "command": command,
                "cwd": cwd,
                "timeout": timeout,
                "policy": policy,
                "limits": limits,
                "backend": backend,
                "secrets": secrets,
                "trace": trace,
                "stream": True,
            },
            {"job.started": types.Started, "job.output": types.OutputChunk},
            types.RunJobResult,
        )

    def files(
        self,
        id: str,
        path: str | None = None,
        *,
        recursive: bool | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> types.FileList:
        """List a workspace's files."""
        return self._transport.call(
            "workspace.files",
            {"id": id, "path": path, "recursive": recursive, "limit": limit, "cursor": cursor},
            types.FileList,
        )

    def iter_entries(
        self,
        id: str,
        path: str | None = None,
        *,
        recursive: bool | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Iterator[types.FileInfo]:
        """Yield the entries on each page of `files`. The limit is that of one page."""
        while True:
            page = self.files(id=id, path=path, recursive=recursive, limit=limit, cursor=cursor)
            yield from page.entries
            cursor = page.next_cursor
            if not cursor:
                return

    def fork(self, id: str, *, new_id: str | None = None, checkpoint: str | None = None) -> types.WorkspaceInfo:
        """Make a new workspace with another's files and settings."""
        return self._transport.call(
            "workspace.fork", {"id": id, "new_id": new_id, "checkpoint": checkpoint}, types.WorkspaceInfo
        )

    def git(
        self,
        id: str,
        operation: str,
        *,
        args: builtins.list[str] | None = None,
        cwd: str | None = None,
        token: str | None = None,
        token_host: str | None = None,
        mounts: builtins.list[types.Mount] | None = None,
        environment: types.Environment | None = None,
    ) -> types.RunJobResult:
        """Run a git operation in a workspace, and return the job's result."""
        return self._transport.call(
            "workspace.git",
            {
                "id": id,
                "operation": operation,
                "args": args,
                "cwd": cwd,
                "token": token,
                "token_host": token_host,
                "mounts": mounts,
                "environment": environment,
            },
            types.RunJobResult,
        )

    def grep(
        self,
        id: str,
        pattern: str,
        path: str | None = None,
        *,
        fixed: bool | None = None,
        ignore_case: bool | None = None,
        include: builtins.list[str] | None = None,
        limit: int | None = None,
    ) -> types.GrepResult:
        """Search a workspace's text files."""
        return self._transport.call(
            "workspace.grep",
            {
                "id": id,
                "pattern": pattern,
                "fixed": fixed,
                "ignore_case": ignore_case,
                "path": path,
                "include": include,
                "limit": limit,
            },
            types.GrepResult,
        )

    def info(self, id: str) -> types.WorkspaceInfo:
        """Describe a workspace: its settings, size and checkpoints."""
        return self._transport.call("workspace.info", {"id": id}, types.WorkspaceInfo)

    def list(self, *, limit: int | None = None, cursor: str | None = None) -> types.WorkspaceList:
        """List workspaces, by id."""
        return self._transport.call("workspace.list", {"limit": limit, "cursor": cursor}, types.WorkspaceList)

    def iter_workspaces(
        self, *, limit: int | None = None, cursor: str | None = None
    ) -> Iterator[types.WorkspaceSummary]:
        """Yield the workspaces on each page of `list`. The limit is that of one page."""
        while True:
            page = self.list(limit=limit, cursor=cursor)
            yield from page.workspaces
            cursor = page.next_cursor
            if not cursor:
                return

    def mark_applied(
        self,
        id: str,
        *,
        snapshot: str | None = None,
        changes: builtins.list[types.FileChange] | None = None,
        undo: bool | None = None,
    ) -> None:
        """Say that the directory has all or some of a workspace's latest changes, so that the next start from there."""
        self._transport.call(
            "workspace.mark_applied", {"id": id, "snapshot": snapshot, "changes": changes, "undo": undo}, NoneType
        )

    def read(self, id: str, path: str, *, offset: int | None = None, length: int | None = None) -> types.FileContent:
        """Read a part of a workspace's file."""
        return self._transport.call(
            "workspace.read", {"id": id, "path": path, "offset": offset, "length": length}, types.FileContent
        )

    def read_change(self, id: str, sha256: str, *, offset: int | None = None, length: int | None = None) -> types.Chunk:
        """Read a part of an old or new content in a workspace's latest changes."""
        return self._transport.call(
            "workspace.read_change", {"id": id, "sha256": sha256, "offset": offset, "length": length}, types.Chunk
        )

    def remove(self, id: str, path: str, *, recursive: bool | None = None) -> None:
        """Delete a file or directory of a workspace."""
        self._transport.call("workspace.remove", {"id": id, "path": path, "recursive": recursive}, NoneType)

    def restore(self, id: str, *, checkpoint: str | None = None) -> types.Checkpoint:
        """Put a workspace back as a checkpoint has it."""
        return self._transport.call("workspace.restore", {"id": id, "checkpoint": checkpoint}, types.Checkpoint)

    def settings(self, id: str) -> types.WorkspaceSummary:
        """Return a workspace's settings alone, which takes no look at its files."""
        return self._transport.call("workspace.settings", {"id": id}, types.WorkspaceSummary)

    def sync(self, id: str, *, resolved: bool | None = None) -> types.SyncResult:
        """Merge into a workspace what has changed in the directory that it was copied from."""
        return self._transport.call("workspace.sync", {"id": id, "resolved": resolved}, types.SyncResult)

    def update(
        self,
        id: str | None = None,
        *,
        policy: types.Policy | None = None,
        limits: types.Limits | None = None,
        backend: types.Backend | None = None,
        env: Mapping[str, str] | None = None,
        quota_mb: int | None = None,
        git_name: str | None = None,
        git_email: str | None = None,
        git: types.GitSettings | None = None,
        follow: bool | None = None,
        ssh_known_hosts: str | None = None,
        ssh_key: str | None = None,
        from_: str | None = None,
        include: builtins.list[str] | None = None,
        exclude: builtins.list[str] | None = None,
        allow_secret_paths: builtins.list[str] | None = None,
    ) -> types.WorkspaceInfo:
        """Replace those of a workspace's settings that are given."""
        return self._transport.call(
            "workspace.update",
            {
                "id": id,
                "policy": policy,
                "limits": limits,
                "backend": backend,
                "env": env,
                "quota_mb": quota_mb,
                "git_name": git_name,
                "git_email": git_email,
                "git": git,
                "follow": follow,
                "ssh_known_hosts": ssh_known_hosts,
                "ssh_key": ssh_key,
                "from": from_,
                "include": include,
                "exclude": exclude,
                "allow_secret_paths": allow_secret_paths,
            },
            types.WorkspaceInfo,
        )

    def write(
        self,
        id: str,
        path: str,
        *,
        content: str | None = None,
        data: bytes | None = None,
        executable: bool | None = None,
    ) -> types.FileInfo:
        """Replace a workspace's file in one step, making the directories above it."""
        return self._transport.call(
            "workspace.write",
            {"id": id, "path": path, "content": content, "base64": data, "executable": executable},
            types.FileInfo,
        )


class BoundJobMethods(Handle):
    def artifacts(self) -> types.ArtifactList:
        """List a job's artifacts."""
        return self._transport.call("job.artifacts", {"job_id": self.id}, types.ArtifactList)

    def attach(
        self, *, stdout_offset: int | None = None, stderr_offset: int | None = None, no_wait: bool | None = None
    ) -> Stream[types.OutputChunk, types.RunJobResult]:
        """Send a job's output as job.output notifications, then return its result."""
        return self._transport.stream(
            "job.attach",
            {"job_id": self.id, "stdout_offset": stdout_offset, "stderr_offset": stderr_offset, "no_wait": no_wait},
            {"job.output": types.OutputChunk},
            types.RunJobResult,
        )

    def cancel(self, *, caller: str | None = None) -> types.RunJobResult:
        """End a job and return its terminal result."""
        return self._transport.call("job.cancel", {"job_id": self.id, "caller": caller}, types.RunJobResult)

    def changes(self) -> types.ChangeSet:
        """Return a job's changes with the hashes before and after."""
        return self._transport.call("job.changes", {"job_id": self.id}, types.ChangeSet)

    def delete(self) -> None:
        """Remove the record of a job that has ended."""
        self._transport.call("job.delete", {"job_id": self.id}, NoneType)

    def diff(self) -> types.Diff:
        """Return a job's changes as a patch for git apply."""
        return self._transport.call("job.diff", {"job_id": self.id}, types.Diff)

    def exec(self, command: types.Command, *, timeout_ms: int | None = None) -> types.RunJobResult:
        """Run another command in a running job's sandbox, and return its result. Hanging up cancels it."""
        return self._transport.call(
            "job.exec", {"job_id": self.id, "command": command, "timeout_ms": timeout_ms}, types.RunJobResult
        )

    def exec_stream(
        self, command: types.Command, *, timeout_ms: int | None = None
    ) -> Stream[types.Started | types.OutputChunk, types.RunJobResult]:
        """Call `exec`, and get its events before its result."""
        return self._transport.stream(
            "job.exec",
            {"job_id": self.id, "command": command, "timeout_ms": timeout_ms, "stream": True},
            {"job.started": types.Started, "job.output": types.OutputChunk},
            types.RunJobResult,
        )

    def get(self) -> types.RunJobResult:
        """Return a job's result so far."""
        return self._transport.call("job.get", {"job_id": self.id}, types.RunJobResult)

    def input(self, *, data: bytes | None = None, eof: bool | None = None, offset: int | None = None) -> None:
        """Write to the stdin of a job with command.interactive."""
        self._transport.call("job.input", {"job_id": self.id, "base64": data, "eof": eof, "offset": offset}, NoneType)

    def publish(self, port: int, *, listen: str | None = None) -> types.PublishedPort:
        """Make a port of a job's sandbox appear on the host's loopback until the job ends, for its owner's uid
        alone."""
        return self._transport.call(
            "job.publish", {"job_id": self.id, "port": port, "listen": listen}, types.PublishedPort
        )

    def read_artifact(self, path: str, *, offset: int | None = None, length: int | None = None) -> types.Chunk:
        """Read a part of an artifact."""
        return self._transport.call(
            "job.read_artifact", {"job_id": self.id, "path": path, "offset": offset, "length": length}, types.Chunk
        )

    def read_change(self, sha256: str, *, offset: int | None = None, length: int | None = None) -> types.Chunk:
        """Read a part of a changed file's old or new content."""
        return self._transport.call(
            "job.read_change", {"job_id": self.id, "sha256": sha256, "offset": offset, "length": length}, types.Chunk
        )

    def replay(self, *, secrets: list[types.Secret] | None = None) -> types.RunJobResult:
        """Run a job again on its recorded input, and compare the results."""
        return self._transport.call("job.replay", {"job_id": self.id, "secrets": secrets}, types.RunJobResult)

    def resize(self, rows: int, cols: int) -> None:
        """Change the size of the terminal of a job with command.tty."""
        self._transport.call("job.resize", {"job_id": self.id, "rows": rows, "cols": cols}, NoneType)

    def signal(self, signal: str) -> None:
        """Send a signal to the process group of a job's command."""
        self._transport.call("job.signal", {"job_id": self.id, "signal": signal}, NoneType)

    def wait(self) -> types.RunJobResult:
        """Return a job's terminal result."""
        return self._transport.call("job.wait", {"job_id": self.id}, types.RunJobResult)


class BoundSandboxMethods(Handle):
    def checkpoint(self, *, name: str | None = None, memory: bool | None = None) -> types.SandboxCheckpoint:
        """Save a sandbox's files, and a microVM's memory, as they are at one instant."""
        return self._transport.call(
            "sandbox.checkpoint", {"id": self.id, "name": name, "memory": memory}, types.SandboxCheckpoint
        )

    def checkpoints(self, *, limit: int | None = None, cursor: str | None = None) -> types.SandboxCheckpointList:
        """List checkpoints of sandboxes, the oldest first."""
        return self._transport.call(
            "sandbox.checkpoints", {"id": self.id, "limit": limit, "cursor": cursor}, types.SandboxCheckpointList
        )

    def iter_checkpoints(
        self, *, limit: int | None = None, cursor: str | None = None
    ) -> Iterator[types.SandboxCheckpoint]:
        """Yield the checkpoints on each page of `checkpoints`. The limit is that of one page."""
        while True:
            page = self.checkpoints(limit=limit, cursor=cursor)
            yield from page.checkpoints
            cursor = page.next_cursor
            if not cursor:
                return

    def delete(self) -> None:
        """End a sandbox's processes, and remove it with its own files."""
        self._transport.call("sandbox.delete", {"id": self.id}, NoneType)

    def delete_checkpoint(self, *, checkpoint: str | None = None) -> None:
        """Remove a checkpoint of a sandbox."""
        self._transport.call("sandbox.delete_checkpoint", {"id": self.id, "checkpoint": checkpoint}, NoneType)

    def download(self, path: str, *, tar: bool | None = None, user: str | None = None) -> Stream[bytes, types.Transfer]:
        """Send a file, or a tar archive of a path, as raw bytes before the result."""
        return self._transport.stream(
            "sandbox.download", {"id": self.id, "path": path, "tar": tar, "user": user}, {}, types.Transfer
        )

    def exec(
        self,
        command: types.Command,
        *,
        job_id: str | None = None,
        trace: Mapping[str, Any] | None = None,
        entrypoint: bool | None = None,
        timeout_ms: int | None = None,
        limits: types.OutputCaps | None = None,
        background: bool | None = None,
    ) -> types.RunJobResult:
        """Run a command in a sandbox, and return the job's result. Hanging up cancels it, unless it is in the
        background."""
        return self._transport.call(
            "sandbox.exec",
            {
                "id": self.id,
                "job_id": job_id,
                "trace": trace,
                "command": command,
                "entrypoint": entrypoint,
                "timeout_ms": timeout_ms,
                "limits": limits,
                "background": background,
            },
            types.RunJobResult,
        )

    def exec_stream(
        self,
        command: types.Command,
        *,
        job_id: str | None = None,
        trace: Mapping[str, Any] | None = None,
        entrypoint: bool | None = None,
        timeout_ms: int | None = None,
        limits: types.OutputCaps | None = None,
        background: bool | None = None,
    ) -> Stream[types.Started | types.OutputChunk, types.RunJobResult]:
        """Call `exec`, and get its events before its result."""
        return self._transport.stream(
            "sandbox.exec",
            {
                "id": self.id,
                "job_id": job_id,
                "trace": trace,
                "command": command,
                "entrypoint": entrypoint,
                "timeout_ms": timeout_ms,
                "limits": limits,
                "background": background,
                "stream": True,
            },
            {"job.started": types.Started, "job.output": types.OutputChunk},
            types.RunJobResult,
        )

    def files(
        self,
        path: str | None = None,
        *,
        recursive: bool | None = None,
        depth: int | None = None,
        details: bool | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        user: str | None = None,
    ) -> types.SandboxFileList:
        """List a sandbox's files."""
        return self._transport.call(
            "sandbox.files",
            {
                "id": self.id,
                "path": path,
                "recursive": recursive,
                "depth": depth,
                "details": details,
                "limit": limit,
                "cursor": cursor,
                "user": user,
            },
            types.SandboxFileList,
        )

    def iter_entries(
        self,
        path: str | None = None,
        *,
        recursive: bool | None = None,
        depth: int | None = None,
        details: bool | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        user: str | None = None,
    ) -> Iterator[types.FileInfo]:
        """Yield the entries on each page of `files`. The limit is that of one page."""
        while True:
            page = self.files(
                path=path, recursive=recursive, depth=depth, details=details, limit=limit, cursor=cursor, user=user
            )
            yield from page.entries
            cursor = page.next_cursor
            if not cursor:
                return

    def grep(
        self,
        pattern: str,
        path: str | None = None,
        *,
        fixed: bool | None = None,
        ignore_case: bool | None = None,
        include: list[str] | None = None,
        limit: int | None = None,
        user: str | None = None,
    ) -> types.SandboxGrepResult:
        """Search a sandbox's text files."""
        return self._transport.call(
            "sandbox.grep",
            {
                "id": self.id,
                "pattern": pattern,
                "fixed": fixed,
                "ignore_case": ignore_case,
                "path": path,
                "include": include,
                "limit": limit,
                "user": user,
            },
            types.SandboxGrepResult,
        )

    def info(self) -> types.SandboxInfo:
        """Describe a sandbox: its state, settings, usage, ports and network."""
        return self._transport.call("sandbox.info", {"id": self.id}, types.SandboxInfo)

    def measure(self) -> types.SandboxLoad:
        """Say how much CPU time, memory and disk a running sandbox uses."""
        return self._transport.call("sandbox.measure", {"id": self.id}, types.SandboxLoad)

    def mkdir(self, path: str, *, mode: str | None = None, user: str | None = None) -> types.SandboxFileInfo:
        """Make a directory in a sandbox, and those above it."""
        return self._transport.call(
            "sandbox.mkdir", {"id": self.id, "path": path, "mode": mode, "user": user}, types.SandboxFileInfo
        )

    def move(self, path: str, to: str, *, user: str | None = None) -> types.SandboxFileInfo:
        """Give a sandbox's file or directory a new path."""
        return self._transport.call(
            "sandbox.move", {"id": self.id, "path": path, "to": to, "user": user}, types.SandboxFileInfo
        )

    def pause(self) -> types.SandboxInfo:
        """Stop a sandbox's processes where they are, until a call or a connection needs them."""
        return self._transport.call("sandbox.pause", {"id": self.id}, types.SandboxInfo)

    def processes(self) -> types.SandboxProcessList:
        """List the commands that are running in a sandbox, the oldest first."""
        return self._transport.call("sandbox.processes", {"id": self.id}, types.SandboxProcessList)

    def publish(self, port: int, *, listen: str | None = None) -> types.PublishedPort:
        """Make a port of a sandbox's loopback appear on the host's, for its owner's uid alone."""
        return self._transport.call(
            "sandbox.publish", {"id": self.id, "port": port, "listen": listen}, types.PublishedPort
        )

    def read(
        self, path: str, *, offset: int | None = None, length: int | None = None, user: str | None = None
    ) -> types.SandboxFileContent:
        """Read a part of a sandbox's file."""
        return self._transport.call(
            "sandbox.read",
            {"id": self.id, "path": path, "offset": offset, "length": length, "user": user},
            types.SandboxFileContent,
        )

    def remove(self, path: str, *, recursive: bool | None = None, user: str | None = None) -> types.SandboxDone:
        """Delete a file or directory of a sandbox."""
        return self._transport.call(
            "sandbox.remove", {"id": self.id, "path": path, "recursive": recursive, "user": user}, types.SandboxDone
        )

    def restore(self, *, checkpoint: str | None = None) -> types.SandboxInfo:
        """End a sandbox's processes, and put it back as a checkpoint has it."""
        return self._transport.call("sandbox.restore", {"id": self.id, "checkpoint": checkpoint}, types.SandboxInfo)

    def resume(self) -> types.SandboxInfo:
        """Let a paused sandbox's processes go on, or start one that is stopped."""
        return self._transport.call("sandbox.resume", {"id": self.id}, types.SandboxInfo)

    def stat(
        self, path: str | None = None, *, no_follow: bool | None = None, user: str | None = None
    ) -> types.SandboxFileInfo:
        """Describe a file or directory of a sandbox."""
        return self._transport.call(
            "sandbox.stat", {"id": self.id, "path": path, "no_follow": no_follow, "user": user}, types.SandboxFileInfo
        )

    def stop(self) -> types.SandboxInfo:
        """End a sandbox's processes, and keep its files."""
        return self._transport.call("sandbox.stop", {"id": self.id}, types.SandboxInfo)

    def unpublish(self, port: int, *, listen: str | None = None) -> types.PublishedPort:
        """Withdraw a published port, and cut its connections."""
        return self._transport.call(
            "sandbox.unpublish", {"id": self.id, "port": port, "listen": listen}, types.PublishedPort
        )

    def update(
        self,
        *,
        metadata: Mapping[str, str] | None = None,
        idle_ms: int | None = None,
        lifetime_ms: int | None = None,
        policy: types.NetworkPolicy | None = None,
        secrets: list[types.Secret] | None = None,
    ) -> types.SandboxInfo:
        """Replace those of a sandbox's settings that are given."""
        return self._transport.call(
            "sandbox.update",
            {
                "id": self.id,
                "metadata": metadata,
                "idle_ms": idle_ms,
                "lifetime_ms": lifetime_ms,
                "policy": policy,
                "secrets": secrets,
            },
            types.SandboxInfo,
        )

    def upload(
        self,
        path: str,
        source: Source,
        *,
        tar: bool | None = None,
        mode: str | None = None,
        attributes: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> types.Transfer:
        """Write a file, or unpack a tar archive, from raw bytes that follow the call."""
        return self._transport.call(
            "sandbox.upload",
            {"id": self.id, "path": path, "tar": tar, "mode": mode, "attributes": attributes, "user": user},
            types.Transfer,
            source,
        )

    def watch(
        self, path: str | None = None, *, recursive: bool | None = None, user: str | None = None
    ) -> Stream[types.FileEvent, types.SandboxDone]:
        """Send the changes in a sandbox's directory as notifications, until the caller hangs up."""
        return self._transport.stream(
            "sandbox.watch",
            {"id": self.id, "path": path, "recursive": recursive, "user": user},
            {"sandbox.event": types.FileEvent},
            types.SandboxDone,
        )

    def write(
        self,
        path: str,
        *,
        content: str | None = None,
        data: bytes | None = None,
        append: bool | None = None,
        mode: str | None = None,
        user: str | None = None,
    ) -> types.SandboxFileInfo:
        """Replace a sandbox's file or add to it, making the directories above it."""
        return self._transport.call(
            "sandbox.write",
            {
                "id": self.id,
                "path": path,
                "content": content,
                "base64": data,
                "append": append,
                "mode": mode,
                "user": user,
            },
            types.SandboxFileInfo,
        )


class BoundWorkspaceMethods(Handle):
    def changes(self, *, ignored: list[str] | None = None) -> types.WorkspaceChanges:
        """Return how a workspace differs from the directory that it was copied from."""
        return self._transport.call("workspace.changes", {"id": self.id, "ignored": ignored}, types.WorkspaceChanges)

    def checkpoint(self, *, checkpoint: str | None = None) -> types.Checkpoint:
        """Record a workspace's files and $HOME as they are now."""
        return self._transport.call("workspace.checkpoint", {"id": self.id, "checkpoint": checkpoint}, types.Checkpoint)

    def clone(self, url: str, *, branch: str | None = None, token: str | None = None) -> types.RunJobResult:
        """Clone a repository into a workspace's repos/NAME, or pull it, and return the job's result."""
        return self._transport.call(
            "workspace.clone", {"id": self.id, "url": url, "branch": branch, "token": token}, types.RunJobResult
        )

    def delete(self) -> None:
        """Remove a workspace in which nothing runs, with its checkpoints."""
        self._transport.call("workspace.delete", {"id": self.id}, NoneType)

    def delete_checkpoint(self, *, checkpoint: str | None = None) -> None:
        """Remove a checkpoint."""
        self._transport.call("workspace.delete_checkpoint", {"id": self.id, "checkpoint": checkpoint}, NoneType)

    def diff(self, *, ignored: list[str] | None = None) -> types.Diff:
        """Return the same as a patch for git apply."""
        return self._transport.call("workspace.diff", {"id": self.id, "ignored": ignored}, types.Diff)

    def exec(
        self,
        command: str,
        *,
        cwd: str | None = None,
        timeout: float | None = None,
        policy: types.Policy | None = None,
        limits: types.Limits | None = None,
        backend: types.Backend | None = None,
        secrets: list[types.Secret] | None = None,
        trace: Mapping[str, Any] | None = None,
    ) -> types.RunJobResult:
        """Run a command string in a workspace, and return the job's result. Hanging up cancels it."""
        return self._transport.call(
            "workspace.exec",
            {
                "id": self.id,
                "command": command,
                "cwd": cwd,
                "timeout": timeout,
                "policy": policy,
                "limits": limits,
                "backend": backend,
                "secrets": secrets,
                "trace": trace,
            },
            types.RunJobResult,
        )

    def exec_stream(
        self,
        command: str,
        *,
        cwd: str | None = None,
        timeout: float | None = None,
        policy: types.Policy | None = None,
        limits: types.Limits | None = None,
        backend: types.Backend | None = None,
        secrets: list[types.Secret] | None = None,
        trace: Mapping[str, Any] | None = None,
    ) -> Stream[types.Started | types.OutputChunk, types.RunJobResult]:
        """Call `exec`, and get its events before its result."""
        return self._transport.stream(
            "workspace.exec",
            {
                "id": self.id,
                "command": command,
                "cwd": cwd,
                "timeout": timeout,
                "policy": policy,
                "limits": limits,
                "backend": backend,
                "secrets": secrets,
                "trace": trace,
                "stream": True,
            },
            {"job.started": types.Started, "job.output": types.OutputChunk},
            types.RunJobResult,
        )

    def files(
        self,
        path: str | None = None,
        *,
        recursive: bool | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> types.FileList:
        """List a workspace's files."""
        return self._transport.call(
            "workspace.files",
            {"id": self.id, "path": path, "recursive": recursive, "limit": limit, "cursor": cursor},
            types.FileList,
        )

    def iter_entries(
        self,
        path: str | None = None,
        *,
        recursive: bool | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Iterator[types.FileInfo]:
        """Yield the entries on each page of `files`. The limit is that of one page."""
        while True:
            page = self.files(path=path, recursive=recursive, limit=limit, cursor=cursor)
            yield from page.entries
            cursor = page.next_cursor
            if not cursor:
                return

    def git(
        self,
        operation: str,
        *,
        args: list[str] | None = None,
        cwd: str | None = None,
        token: str | None = None,
        token_host: str | None = None,
        mounts: list[types.Mount] | None = None,
        environment: types.Environment | None = None,
    ) -> types.RunJobResult:
        """Run a git operation in a workspace, and return the job's result."""
        return self._transport.call(
            "workspace.git",
            {
                "id": self.id,
                "operation": operation,
                "args": args,
                "cwd": cwd,
                "token": token,
                "token_host": token_host,
                "mounts": mounts,
                "environment": environment,
            },
            types.RunJobResult,
        )

    def grep(
        self,
        pattern: str,
        path: str | None = None,
        *,
        fixed: bool | None = None,
        ignore_case: bool | None = None,
        include: list[str] | None = None,
        limit: int | None = None,
    ) -> types.GrepResult:
        """Search a workspace's text files."""
        return self._transport.call(
            "workspace.grep",
            {
                "id": self.id,
                "pattern": pattern,
                "fixed": fixed,
                "ignore_case": ignore_case,
                "path": path,
                "include": include,
                "limit": limit,
            },
            types.GrepResult,
        )

    def info(self) -> types.WorkspaceInfo:
        """Describe a workspace: its settings, size and checkpoints."""
        return self._transport.call("workspace.info", {"id": self.id}, types.WorkspaceInfo)

    def mark_applied(
        self, *, snapshot: str | None = None, changes: list[types.FileChange] | None = None, undo: bool | None = None
    ) -> None:
        """Say that the directory has all or some of a workspace's latest changes, so that the next start from there."""
        self._transport.call(
            "workspace.mark_applied", {"id": self.id, "snapshot": snapshot, "changes": changes, "undo": undo}, NoneType
        )

    def read(self, path: str, *, offset: int | None = None, length: int | None = None) -> types.FileContent:
        """Read a part of a workspace's file."""
        return self._transport.call(
            "workspace.read", {"id": self.id, "path": path, "offset": offset, "length": length}, types.FileContent
        )

    def read_change(self, sha256: str, *, offset: int | None = None, length: int | None = None) -> types.Chunk:
        """Read a part of an old or new content in a workspace's latest changes."""
        return self._transport.call(
            "workspace.read_change", {"id": self.id, "sha256": sha256, "offset": offset, "length": length}, types.Chunk
        )

    def remove(self, path: str, *, recursive: bool | None = None) -> None:
        """Delete a file or directory of a workspace."""
        self._transport.call("workspace.remove", {"id": self.id, "path": path, "recursive": recursive}, NoneType)

    def restore(self, *, checkpoint: str | None = None) -> types.Checkpoint:
        """Put a workspace back as a checkpoint has it."""
        return self._transport.call("workspace.restore", {"id": self.id, "checkpoint": checkpoint}, types.Checkpoint)

    def settings(self) -> types.WorkspaceSummary:
        """Return a workspace's settings alone, which takes no look at its files."""
        return self._transport.call("workspace.settings", {"id": self.id}, types.WorkspaceSummary)

    def sync(self, *, resolved: bool | None = None) -> types.SyncResult:
        """Merge into a workspace what has changed in the directory that it was copied from."""
        return self._transport.call("workspace.sync", {"id": self.id, "resolved": resolved}, types.SyncResult)

    def update(
        self,
        *,
        policy: types.Policy | None = None,
        limits: types.Limits | None = None,
        backend: types.Backend | None = None,
        env: Mapping[str, str] | None = None,
        quota_mb: int | None = None,
        git_name: str | None = None,
        git_email: str | None = None,
        git: types.GitSettings | None = None,
        follow: bool | None = None,
        ssh_known_hosts: str | None = None,
        ssh_key: str | None = None,
        from_: str | None = None,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
        allow_secret_paths: list[str] | None = None,
    ) -> types.WorkspaceInfo:
        """Replace those of a workspace's settings that are given."""
        return self._transport.call(
            "workspace.update",
            {
                "id": self.id,
                "policy": policy,
                "limits": limits,
                "backend": backend,
                "env": env,
                "quota_mb": quota_mb,
                "git_name": git_name,
                "git_email": git_email,
                "git": git,
                "follow": follow,
                "ssh_known_hosts": ssh_known_hosts,
                "ssh_key": ssh_key,
                "from": from_,
                "include": include,
                "exclude": exclude,
                "allow_secret_paths": allow_secret_paths,
            },
            types.WorkspaceInfo,
        )

    def write(
        self, path: str, *, content: str | None = None, data: bytes | None = None, executable: bool | None = None
    ) -> types.FileInfo:
        """Replace a workspace's file in one step, making the directories above it."""
        return self._transport.call(
            "workspace.write",
            {"id": self.id, "path": path, "content": content, "base64": data, "executable": executable},
            types.FileInfo,
        )


class MethodTable:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.audit = AuditMethods(transport)
        self.image = ImageMethods(transport)
        self.job = JobMethods(transport)
        self.key = KeyMethods(transport)
        self.rpc = RpcMethods(transport)
        self.sandbox = SandboxMethods(transport)
        self.schedule = ScheduleMethods(transport)
        self.system = SystemMethods(transport)
        self.workspace = WorkspaceMethods(transport)
