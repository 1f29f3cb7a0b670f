"""One call, on a connection of its own."""

import socket
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from .._exceptions import DisconnectedError, RunnerError
from .._protocol import PIECE_BYTES, RETRY_PAUSE, Message, Reply, Sent, data_header, parse, request, unreachable
from . import system


async def exchange(
    path: str, method: str, params: Mapping[str, object], source: system.AsyncSource = b""
) -> AsyncGenerator[Message, None]:
    """Yield the steps of a call, up to its reply. To close the generator is to hang up, which cancels the call.

    A call that a stopping daemon refuses is repeated on the next daemon.
    """
    line = request(method, params)
    repeatable = True
    while True:
        with socket.socket(socket.AF_UNIX) as connected:
            try:
                await system.connect(connected, path)
            except OSError as error:
                raise unreachable(path, error) from error
            connection = AsyncConnection(connected, method)
            await connection.send(line)
            yield Sent()
            try:
                while not isinstance(message := parse(await connection.read_line()), Reply):
                    repeatable = False
                    if message.method == "sandbox.ready":
                        await connection.upload(source)
                    elif message.method == "sandbox.data":
                        left = message.params["bytes"]
                        while left:
                            piece = await connection.read(left)
                            left -= len(piece)
                            yield piece
                    else:
                        yield message
                break
            except RunnerError as error:
                if not repeatable or error.details.get("retry") != "true" or error.details.get("attach") == "true":
                    raise
        await system.sleep(RETRY_PAUSE)
    yield message


class AsyncConnection:
    """The lines and the raw bytes on a connected socket."""

    def __init__(self, connected: socket.socket, method: str) -> None:
        self._socket = connected
        self._method = method
        self._unread = bytearray()

    async def send(self, data: bytes) -> bool:
        """Report whether the data was sent. A daemon that stops reading has given its reason, which a read gets."""
        try:
            await system.send(self._socket, data)
        except ConnectionError:
            return False
        return True

    async def upload(self, source: system.AsyncSource) -> None:
        async with aclosing(system.pieces(source)) as pieces:
            async for piece in pieces:
                if not isinstance(piece, bytes | bytearray):
                    raise TypeError(f"an upload takes bytes, not {type(piece).__name__}")
                view = memoryview(piece)
                for start in range(0, len(view), PIECE_BYTES):
                    part = view[start : start + PIECE_BYTES]
                    if not await self.send(data_header(len(part)) + part):
                        return
        await self.send(data_header(0))

    async def read_line(self) -> bytes:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            await self._fill()
        return await self.read(end + 1)

    async def read(self, most: int) -> bytes:
        if not self._unread:
            await self._fill()
        data = bytes(self._unread[:most])
        del self._unread[:most]
        return data

    async def _fill(self) -> None:
        try:
            data = await system.receive(self._socket)
        except ConnectionError:
            data = b""
        if not data:
            raise DisconnectedError(f"the daemon hung up during {self._method}")
        self._unread += data
