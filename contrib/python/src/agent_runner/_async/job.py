"""The handle of a job."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from .._protocol import PIECE_BYTES
from ..errors import NotFoundError
from .methods import AsyncBoundJobMethods


class AsyncJob(AsyncBoundJobMethods):
    """One recorded command. As a context manager, it cancels the job at the end of the block if that still runs."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        with suppress(NotFoundError):
            await self.cancel()

    async def write(self, data: str | bytes, *, eof: bool = False) -> None:
        """Write input of any length to an interactive job. With `eof`, close its stdin after that."""
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data) or 1, PIECE_BYTES):
            end = start + PIECE_BYTES
            await self.input(data=data[start:end], eof=eof and end >= len(data))

    async def artifact(self, path: str) -> bytes:
        """Return the whole of an artifact."""
        return b"".join([piece async for piece in self.iter_artifact(path)])

    async def iter_artifact(self, path: str) -> AsyncIterator[bytes]:
        """Yield an artifact in pieces."""
        offset = 0
        while True:
            chunk = await self.read_artifact(path, offset=offset)
            yield chunk.data
            if chunk.eof:
                return
            offset += len(chunk.data)
