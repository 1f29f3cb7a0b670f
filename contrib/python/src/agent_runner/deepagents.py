"""A backend for deepagents, whose commands and files are those of a live sandbox."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileOperationError,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

from . import AsyncClient, AsyncSandbox, Client, Sandbox
from ._tail import Tail
from .errors import NotFoundError, RequestError, RunnerError
from .types import RunJobResult

__all__ = ["AgentRunnerSandbox"]

_FILE_ERRORS: dict[int | None, FileOperationError] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.ELOOP: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
}


class AgentRunnerSandbox(BaseSandbox):
    """The backend for a sandbox that the caller creates and deletes. deepagents' file tools need python3 in there.

    Either kind of handle serves both `invoke` and `ainvoke`. A response has the last `max_output_bytes` of the output.
    """

    def __init__(self, sandbox: Sandbox | AsyncSandbox, *, max_output_bytes: int = 10 << 20) -> None:
        if max_output_bytes < 1:
            raise ValueError(f"max_output_bytes must be at least 1, not {max_output_bytes}")
        self._sync = Sandbox(Client(sandbox.socket), sandbox.id)
        self._async = AsyncSandbox(AsyncClient(sandbox.socket), sandbox.id)
        self._max_output_bytes = max_output_bytes

    @property
    def id(self) -> str:
        return self._sync.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        output = Tail(self._max_output_bytes)
        try:
            with self._sync.stream(command, timeout=timeout) as run:
                for chunk in run:
                    output.add(chunk.data)
                return _response(output, run.result())
        except RequestError as error:
            return ExecuteResponse(str(error), exit_code=126)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        output = Tail(self._max_output_bytes)
        try:
            async with self._async.stream(command, timeout=timeout) as run:
                async for chunk in run:
                    output.add(chunk.data)
                return _response(output, await run.result())
        except RequestError as error:
            return ExecuteResponse(str(error), exit_code=126)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path, error=_check(path)) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            if not response.error:
                with _noting_failure(response):
                    self._sync.upload(path, content)
        return responses

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path, error=_check(path)) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            if not response.error:
                with _noting_failure(response):
                    await self._async.upload(path, content)
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [FileDownloadResponse(path, error=_check(path)) for path in paths]
        for response in responses:
            if not response.error:
                with _noting_failure(response):
                    response.content = self._sync.read_bytes(response.path)
        return responses

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [FileDownloadResponse(path, error=_check(path)) for path in paths]
        for response in responses:
            if not response.error:
                with _noting_failure(response):
                    response.content = await self._async.read_bytes(response.path)
        return responses


def _response(output: Tail, result: RunJobResult) -> ExecuteResponse:
    """Return a command's output, and after it what the model must know of a denial, a timeout or a limit."""
    lines = [output.text()]
    exit_code = result.returncode
    if result.error:
        lines += [result.error.message, result.error.hint or ""]
        exit_code = 124 if result.status == "timed_out" else exit_code or 126
    if exit_code:
        lines += [f"The sandbox has met its limit on {limit}." for limit in result.limits_hit]
    return ExecuteResponse("\n".join(filter(None, lines)), exit_code, output.truncated)


def _check(path: str) -> FileOperationError | None:
    """The paths of deepagents are absolute."""
    return None if path.startswith("/") else "invalid_path"


@contextmanager
def _noting_failure(response: FileUploadResponse | FileDownloadResponse) -> Iterator[None]:
    """Put a failure into one file's response, so that the other files go on. A sandbox that is gone still raises."""
    try:
        yield
    except RunnerError as error:
        if error.os_error:
            response.error = _FILE_ERRORS.get(error.os_error.errno, error.message)
        elif isinstance(error, NotFoundError):
            raise
        else:
            response.error = error.message
