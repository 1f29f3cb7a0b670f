"""Inspect's commands and files, in one live sandbox."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

from .. import AsyncSandbox, errors
from .._tail import Tail


class LiveSandboxEnvironment(SandboxEnvironment):
    """The methods with which a sample uses its sandbox."""

    def __init__(self, sandbox: AsyncSandbox, default_timeout: float = 0) -> None:
        super().__init__()
        self.sandbox = sandbox
        """The handle, for what Inspect has no method for, such as checkpoints and ports."""
        self._default_timeout = default_timeout

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a command. A timeout is never retried, and the sandbox's limits take the place of `concurrency`."""
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdout, stderr = Tail(limit), Tail(limit)
        seconds = self._default_timeout if timeout is None else timeout
        with _as_inspect_errors():
            try:
                async with self.sandbox.stream(cmd, stdin=input, cwd=cwd, env=env, user=user, timeout=seconds) as run:
                    async for chunk in run:
                        (stdout if chunk.stream == "stdout" else stderr).add(chunk.data)
                    result = await run.result()
                if result.error or result.returncode is None:
                    result.check()
            except errors.RunTimedOutError as error:
                output = stdout.text() + stderr.text()
                raise SandboxTimeoutError(error.message, output or None, reason="command") from error
            except errors.RunCommandNotFoundError as error:
                return ExecResult(False, 127, "", error.message)
            except (errors.RunCwdNotFoundError, errors.RunSpawnFailedError, errors.RequestError) as error:
                if error.os_error or _is_about_user(error):
                    raise
                return ExecResult(False, 126, "", error.message)
        assert result.returncode is not None  # A job that has ended has an error or a return code.
        return ExecResult(result.returncode == 0, result.returncode, stdout.text(), stderr.text())

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_inspect_errors():
            await self.sandbox.upload(file, contents.encode() if isinstance(contents, str) else contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        content = bytearray()
        with _as_inspect_errors():
            async with self.sandbox.download(file, user=user) as pieces:
                async for piece in pieces:
                    content += piece
                    if len(content) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else bytes(content)

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["agent-runner", "sandbox", "exec", self.sandbox.id, "-t", *(["--user", user] if user else [])]
        return SandboxConnection(type="agent-runner", command=shlex.join(command), container=self.sandbox.id)

    def default_polling_interval(self) -> float:
        return 0.2


@contextmanager
def _as_inspect_errors() -> Iterator[None]:
    """Raise the exceptions that Inspect documents, which it shows to the model in place of failing the sample."""
    try:
        yield
    except (errors.UnreachableError, errors.DisconnectedError) as error:
        raise SandboxUnavailableError(str(error)) from error
    except errors.RunnerError as error:
        if error.os_error:
            raise error.os_error from error
        if _is_about_user(error):
            raise SandboxUserUnsupportedError(str(error)) from error
        match error:
            case errors.PolicyError():
                raise PermissionError(str(error)) from error
            case (
                errors.RunError() | errors.NotFoundError() | errors.BackendUnavailableError() | errors.QueueFullError()
            ):
                raise SandboxUnavailableError(str(error)) from error
        raise


def _is_about_user(error: errors.RunnerError) -> bool:
    is_refusal = isinstance(error, errors.RunUserNotFoundError | errors.PolicyUserDeniedError)
    return is_refusal or error.details.get("field") in ("user", "command.user")
