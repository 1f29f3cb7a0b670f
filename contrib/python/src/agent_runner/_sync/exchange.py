# Code generated from _async/exchange.py by `make generate-python`. DO NOT EDIT.
"""One call, on a connection of its own."""

import socket
from collections.abc import Generator, Mapping
from contextlib import closing

from .._exceptions import DisconnectedError, RunnerError
from .._protocol import PIECE_BYTES, RETRY_PAUSE, Message, Reply, Sent, data_header, parse, request, unreachable
from . import system


def exchange(
    path: str, method: str, params: Mapping[str, object], source: system.Source = b""
) -> Generator[Message, None]:
    """Yield the steps of a call, up to its reply. To close the generator is to hang up, which cancels the call.

    A call that a stopping daemon refuses is repeated on the next daemon.
    """
    line = request(method, params)
    repeatable = True
    while True:
        with socket.socket(socket.AF_UNIX) as connected:
            try:
                system.connect(connected, path)
            except OSError as error:
                raise unreachable(path, error) from error
            connection = Connection(connected, method)
            connection.send(line)
            yield Sent()
            try:
                while not isinstance(message := parse(connection.read_line()), Reply):
                    repeatable = False
                    if message.method == "sandbox.ready":
                        connection.upload(source)
                    elif message.method == "sandbox.data":
                        left = message.params["bytes"]
                        while left:
                            piece = connection.read(left)
                            left -= len(piece)
                            yield piece
                    else:
                        yield message
                break
            except RunnerError as error:
                if not repeatable or error.details.get("retry") != "true" or error.details.get("attach") == "true":
                    raise
        system.sleep(RETRY_PAUSE)
    yield message


class Connection:
    """The lines and the raw bytes on a connected socket."""

    def __init__(self, connected: socket.socket, method: str) -> None:
        self._socket = connected
        self._method = method
        self._unread = bytearray()

    def send(self, data: bytes) -> bool:
        """Report whether the data was sent. A daemon that stops reading has given its reason, which a read gets."""
        try:
            system.send(self._socket, data)
        except ConnectionError:
            return False
        return True

    def upload(self, source: system.Source) -> None:
        with closing(system.pieces(source)) as pieces:
            for piece in pieces:
                if not isinstance(piece, bytes | bytearray):
                    raise TypeError(f"an upload takes bytes, not {type(piece).__name__}")
                view = memoryview(piece)
                for start in range(0, len(view), PIECE_BYTES):
                    part = view[start : start + PIECE_BYTES]
                    if not self.send(data_header(len(part)) + part):
                        return
        self.send(data_header(0))

    def read_line(self) -> bytes:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            self._fill()
        return self.read(end + 1)

    def read(self, most: int) -> bytes:
        if not self._unread:
            self._fill()
        data = bytes(self._unread[:most])
        del self._unread[:most]
        return data

    def _fill(self) -> None:
        try:
            data = system.receive(self._socket)
        except ConnectionError:
            data = b""
        if not data:
            raise DisconnectedError(f"the daemon hung up during {self._method}")
        self._unread += data
