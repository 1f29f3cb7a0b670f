# Code generated from _async/job.py by `make generate-python`. DO NOT EDIT.
"""The handle of a job."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from .._protocol import PIECE_BYTES
from ..errors import NotFoundError
from .methods import BoundJobMethods


class Job(BoundJobMethods):
    """One recorded command. As a context manager, it cancels the job at the end of the block if that still runs."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(NotFoundError):
            self.cancel()

    def write(self, data: str | bytes, *, eof: bool = False) -> None:
        """Write input of any length to an interactive job. With `eof`, close its stdin after that."""
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data) or 1, PIECE_BYTES):
            end = start + PIECE_BYTES
            self.input(data=data[start:end], eof=eof and end >= len(data))

    def artifact(self, path: str) -> bytes:
        """Return the whole of an artifact."""
        return b"".join(list(self.iter_artifact(path)))

    def iter_artifact(self, path: str) -> Iterator[bytes]:
        """Yield an artifact in pieces."""
        offset = 0
        while True:
            chunk = self.read_artifact(path, offset=offset)
            yield chunk.data
            if chunk.eof:
                return
            offset += len(chunk.data)
