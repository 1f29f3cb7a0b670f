"""The client."""

import os
from typing import Unpack

from .._commands import request_of
from .._protocol import find_socket
from ..types import (
    Command,
    JobOptions,
    OutputChunk,
    RunJobResult,
    SandboxOptions,
    WorkspaceOptions,
)
from .job import AsyncJob
from .methods import AsyncMethodTable
from .sandbox import AsyncSandbox
from .stream import AsyncStream
from .transport import AsyncTransport
from .workspace import AsyncWorkspace


class AsyncClient(AsyncMethodTable):
    """A client of the daemon at `socket`, or else at $AGENT_RUNNER_SOCKET, or else of the installed one.

    It has each method of the API under its own name, such as `client.job.list`. Each call opens a connection of its
    own, so a client may be shared, and needs no closing. A call that is interrupted hangs up, which cancels its job.
    """

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        self.socket = find_socket(socket)
        super().__init__(AsyncTransport(self.socket))

    async def run(self, command: str | list[str] | Command, **options: Unpack[JobOptions]) -> RunJobResult:
        """Run a shell string or an argv in a sandbox of its own. Only the result's `check` raises for a failed job."""
        return await self.job.run(request_of(command, options))

    def stream(
        self, command: str | list[str] | Command, **options: Unpack[JobOptions]
    ) -> AsyncStream[OutputChunk, RunJobResult]:
        """Run a command as `run` does, with all of its output as events. A slow reader holds the command up."""
        params = {"request": request_of(command, options), "stream": True}
        return self._transport.stream("job.run", params, {"job.output": OutputChunk}, RunJobResult)

    async def submit(self, command: str | list[str] | Command, **options: Unpack[JobOptions]) -> AsyncJob:
        """Queue a job that outlives this call."""
        submission = await self.job.submit(request_of(command, options))
        return AsyncJob(self, submission.job_id)

    async def create_sandbox(self, **options: Unpack[SandboxOptions]) -> AsyncSandbox:
        """Make a live sandbox, and return its handle once a command could run."""
        info = await self.sandbox.create(**options)
        return AsyncSandbox(self, info.id)

    async def create_workspace(self, **options: Unpack[WorkspaceOptions]) -> AsyncWorkspace:
        """Make a persistent workspace, and return its handle."""
        info = await self.workspace.create(**options)
        return AsyncWorkspace(self, info.id)
