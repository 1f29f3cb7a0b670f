# Code generated from _async/client.py by `make generate-python`. DO NOT EDIT.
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
from .job import Job
from .methods import MethodTable
from .sandbox import Sandbox
from .stream import Stream
from .transport import Transport
from .workspace import Workspace


class Client(MethodTable):
    """A client of the daemon at `socket`, or else at $AGENT_RUNNER_SOCKET, or else of the installed one.

    It has each method of the API under its own name, such as `client.job.list`. Each call opens a connection of its
    own, so a client may be shared, and needs no closing. A call that is interrupted hangs up, which cancels its job.
    """

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        self.socket = find_socket(socket)
        super().__init__(Transport(self.socket))

    def run(self, command: str | list[str] | Command, **options: Unpack[JobOptions]) -> RunJobResult:
        """Run a shell string or an argv in a sandbox of its own. Only the result's `check` raises for a failed job."""
        return self.job.run(request_of(command, options))

    def stream(
        self, command: str | list[str] | Command, **options: Unpack[JobOptions]
    ) -> Stream[OutputChunk, RunJobResult]:
        """Run a command as `run` does, with all of its output as events. A slow reader holds the command up."""
        params = {"request": request_of(command, options), "stream": True}
        return self._transport.stream("job.run", params, {"job.output": OutputChunk}, RunJobResult)

    def submit(self, command: str | list[str] | Command, **options: Unpack[JobOptions]) -> Job:
        """Queue a job that outlives this call."""
        submission = self.job.submit(request_of(command, options))
        return Job(self, submission.job_id)

    def create_sandbox(self, **options: Unpack[SandboxOptions]) -> Sandbox:
        """Make a live sandbox, and return its handle once a command could run."""
        info = self.sandbox.create(**options)
        return Sandbox(self, info.id)

    def create_workspace(self, **options: Unpack[WorkspaceOptions]) -> Workspace:
        """Make a persistent workspace, and return its handle."""
        info = self.workspace.create(**options)
        return Workspace(self, info.id)
