"""The handle of a persistent workspace."""

from typing import Self

from .methods import AsyncBoundWorkspaceMethods


class AsyncWorkspace(AsyncBoundWorkspaceMethods):
    """A directory and a $HOME that last until they are deleted. Each command there gets a new sandbox."""

    async def read_bytes(self, path: str) -> bytes:
        """Return the whole of a file."""
        pieces, offset = [], 0
        while True:
            part = await self.read(path, offset=offset)
            pieces.append(part.data or (part.content or "").encode())
            if part.eof:
                return b"".join(pieces)
            offset = part.next_offset

    async def fork(self, new_id: str | None = None, *, checkpoint: str | None = None) -> Self:
        """Make a workspace with a copy of this one's settings, and of its files as they are now or in a checkpoint."""
        info = await self._client.workspace.fork(self.id, new_id=new_id, checkpoint=checkpoint)
        return type(self)(self._client, info.id)
