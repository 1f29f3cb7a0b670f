"""What the synchronous client needs of the system: a socket, a pause, a thread, and the bytes of an upload."""

import contextlib
import socket
import threading
from collections.abc import Callable, Generator, Iterable
from time import sleep
from typing import IO, TypeAlias

from .._protocol import PIECE_BYTES

__all__ = ["Source", "connect", "in_background", "pieces", "receive", "send", "sleep"]

Source: TypeAlias = bytes | IO[bytes] | Iterable[bytes]


def connect(connection: socket.socket, path: str) -> None:
    connection.setblocking(True)  # A default timeout of the process would cut long commands off.
    connection.connect(path)


def send(connection: socket.socket, data: bytes) -> None:
    connection.sendall(data, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> bytes:
    return connection.recv(PIECE_BYTES)


def pieces(source: Source) -> Generator[bytes, None, None]:
    if isinstance(source, bytes | bytearray):
        yield source
    elif hasattr(source, "read"):
        while piece := source.read(PIECE_BYTES):
            yield piece
    else:
        yield from source


def in_background(work: Callable[[], None], until: contextlib.ExitStack) -> None:
    """Run `work` in a thread. A thread cannot be cancelled, so the work must end by itself once the stack is closed."""
    threading.Thread(target=work, daemon=True).start()
