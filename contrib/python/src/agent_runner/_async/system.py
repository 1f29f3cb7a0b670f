"""What the asynchronous client needs of the system: a socket, a pause, a task, and the bytes of an upload."""

import asyncio
import contextlib
import socket
from asyncio import sleep
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable
from typing import IO, TypeAlias

from .._protocol import PIECE_BYTES, RETRY_PAUSE

__all__ = ["AsyncSource", "connect", "in_background", "pieces", "receive", "send", "sleep"]

AsyncSource: TypeAlias = bytes | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]


async def connect(connection: socket.socket, path: str) -> None:
    connection.setblocking(False)
    while True:
        try:
            return connection.connect(path)
        except BlockingIOError:
            # The backlog is full. The event loop's own sock_connect would take that for a connection under way.
            await sleep(RETRY_PAUSE)


async def send(connection: socket.socket, data: bytes) -> None:
    await sleep(0)  # A socket that is always ready would keep other tasks, and a cancellation, waiting.
    await asyncio.get_running_loop().sock_sendall(connection, data)


async def receive(connection: socket.socket) -> bytes:
    await sleep(0)  # The reason is as in send.
    return await asyncio.get_running_loop().sock_recv(connection, PIECE_BYTES)


async def pieces(source: AsyncSource) -> AsyncGenerator[bytes, None]:
    if isinstance(source, bytes | bytearray):
        yield source
    elif hasattr(source, "read") and not isinstance(source, AsyncIterable):
        while piece := await asyncio.to_thread(source.read, PIECE_BYTES):
            yield piece
    elif isinstance(source, AsyncIterable):
        async for piece in source:
            yield piece
    else:
        for piece in source:
            yield piece


def in_background(work: Callable[[], Coroutine[None, None, None]], until: contextlib.ExitStack) -> None:
    """Run `work` as a task, which is cancelled when the stack is closed."""
    until.callback(asyncio.create_task(work()).cancel)
