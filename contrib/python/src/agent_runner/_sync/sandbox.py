# Code generated from _async/sandbox.py by `make generate-python`. DO NOT EDIT.
"""The handle of a live sandbox."""

from contextlib import suppress
from typing import Self, Unpack

from .._commands import CommandOptions, command_of, split_options
from .._protocol import new_job_id
from ..errors import NotFoundError
from ..types import Command, OutputChunk, RunJobResult
from .feeding import MAX_INLINE_INPUT, feed
from .job import Job
from .methods import BoundSandboxMethods
from .stream import Stream


class Sandbox(BoundSandboxMethods):
    """A machine whose files and processes last from one command to the next.

    As a context manager, it deletes the sandbox at the end of the block.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(NotFoundError):
            self.delete()

    def run(self, command: str | list[str] | Command, **options: Unpack[CommandOptions]) -> RunJobResult:
        """Run a shell string or an argv, and return its result. Only the result's `check` raises for a failed job."""
        whole, stdin, timeout_ms = split_options(command, options)
        if len(stdin or b"") <= MAX_INLINE_INPUT:
            return self.exec(command_of(whole, stdin_data=stdin), timeout_ms=timeout_ms)
        with self.stream(command, **options) as stream:
            return stream.result()

    def stream(
        self, command: str | list[str] | Command, **options: Unpack[CommandOptions]
    ) -> Stream[OutputChunk, RunJobResult]:
        """Run a command as `run` does, with all of its output as events. A slow reader holds the command up."""
        whole, stdin, timeout_ms = split_options(command, options)
        job = Job(self._client, new_job_id())
        params: dict[str, object] = {"id": self.id, "job_id": job.id, "timeout_ms": timeout_ms, "stream": True}
        if stdin is None or len(stdin) <= MAX_INLINE_INPUT:
            params["command"] = command_of(whole, stdin_data=stdin)
            messages = self._transport.messages("sandbox.exec", params)
        else:
            params["command"] = command_of(whole, interactive=True)
            messages = feed(self._transport.messages("sandbox.exec", params), job, stdin)
        return Stream(messages, {"job.output": OutputChunk}, RunJobResult)

    def start(
        self,
        command: str | list[str] | Command,
        *,
        interactive: bool | None = None,
        tty: bool | None = None,
        **options: Unpack[CommandOptions],
    ) -> Job:
        """Start a command in the background, by default with no timeout. One that cannot start raises its error."""
        whole, stdin, timeout_ms = split_options(command, options)
        whole = command_of(whole, stdin_data=stdin, interactive=interactive, tty=tty)
        result = self.exec(whole, timeout_ms=timeout_ms, background=True)
        if result.error and result.returncode is None:
            result.check()
        return Job(self._client, result.job_id)

    def read_bytes(self, path: str, *, user: str | None = None) -> bytes:
        """Return the whole of a file. Its counterpart is `upload`."""
        with self.download(path, user=user) as pieces:
            return b"".join(list(pieces))

    def fork(self, count: int = 1, *, memory: bool | None = None) -> list[Self]:
        """Make sandboxes that start from what this one has now."""
        forks = self._client.sandbox.fork(self.id, count=count, memory=memory)
        return [type(self)(self._client, info.id) for info in forks.sandboxes]
