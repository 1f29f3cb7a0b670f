"""The handle of a live sandbox."""

from contextlib import suppress
from typing import Self, Unpack

from .._commands import CommandOptions, command_of, split_options
from .._protocol import new_job_id
from ..errors import NotFoundError
from ..types import Command, OutputChunk, RunJobResult
from .feeding import MAX_INLINE_INPUT, feed
from .job import AsyncJob
from .methods import AsyncBoundSandboxMethods
from .stream import AsyncStream


class AsyncSandbox(AsyncBoundSandboxMethods):
    """A machine whose files and processes last from one command to the next.

    As a context manager, it deletes the sandbox at the end of the block.
    """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        with suppress(NotFoundError):
            await self.delete()

    async def run(self, command: str | list[str] | Command, **options: Unpack[CommandOptions]) -> RunJobResult:
        """Run a shell string or an argv, and return its result. Only the result's `check` raises for a failed job."""
        whole, stdin, timeout_ms = split_options(command, options)
        if len(stdin or b"") <= MAX_INLINE_INPUT:
            return await self.exec(command_of(whole, stdin_data=stdin), timeout_ms=timeout_ms)
        async with self.stream(command, **options) as stream:
            return await stream.result()

    def stream(
        self, command: str | list[str] | Command, **options: Unpack[CommandOptions]
    ) -> AsyncStream[OutputChunk, RunJobResult]:
        """Run a command as `run` does, with all of its output as events. A slow reader holds the command up."""
        whole, stdin, timeout_ms = split_options(command, options)
        job = AsyncJob(self._client, new_job_id())
        params: dict[str, object] = {"id": self.id, "job_id": job.id, "timeout_ms": timeout_ms, "stream": True}
        if stdin is None or len(stdin) <= MAX_INLINE_INPUT:
            params["command"] = command_of(whole, stdin_data=stdin)
            messages = self._transport.messages("sandbox.exec", params)
        else:
            params["command"] = command_of(whole, interactive=True)
            messages = feed(self._transport.messages("sandbox.exec", params), job, stdin)
        return AsyncStream(messages, {"job.output": OutputChunk}, RunJobResult)

    async def start(
        self,
        command: str | list[str] | Command,
        *,
        interactive: bool | None = None,
        tty: bool | None = None,
        **options: Unpack[CommandOptions],
    ) -> AsyncJob:
        """Start a command in the background, by default with no timeout. One that cannot start raises its error."""
        whole, stdin, timeout_ms = split_options(command, options)
        whole = command_of(whole, stdin_data=stdin, interactive=interactive, tty=tty)
        result = await self.exec(whole, timeout_ms=timeout_ms, background=True)
        if result.error and result.returncode is None:
            result.check()
        return AsyncJob(self._client, result.job_id)

    async def read_bytes(self, path: str, *, user: str | None = None) -> bytes:
        """Return the whole of a file. Its counterpart is `upload`."""
        async with self.download(path, user=user) as pieces:
            return b"".join([piece async for piece in pieces])

    async def fork(self, count: int = 1, *, memory: bool | None = None) -> list[Self]:
        """Make sandboxes that start from what this one has now."""
        forks = await self._client.sandbox.fork(self.id, count=count, memory=memory)
        return [type(self)(self._client, info.id) for info in forks.sandboxes]
