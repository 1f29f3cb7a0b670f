# Code generated from _async/transport.py by `make generate-python`. DO NOT EDIT.
"""The two ways in which the generated methods call the daemon."""

from collections.abc import Generator, Mapping
from typing import Any, TypeVar

from .._protocol import Message
from .exchange import exchange
from .restarts import follow, outlasts_daemon
from .stream import Stream
from .system import Source

Result = TypeVar("Result")


class Transport:
    """The way to one daemon."""

    def __init__(self, path: str) -> None:
        self.path = path

    def call(self, method: str, params: Mapping[str, object], result: type[Result], source: Source = b"") -> Result:
        stream: Stream[object, Result] = Stream(self.messages(method, params, source), {}, result)
        with stream:
            return stream.result()

    def stream(
        self, method: str, params: Mapping[str, object], events: Mapping[str, type], result: type[Result]
    ) -> Stream[Any, Result]:
        return Stream(self.messages(method, params), events, result)

    def messages(self, method: str, params: Mapping[str, object], source: Source = b"") -> Generator[Message, None]:
        if outlasts_daemon(method, params):
            return follow(self.path, method, params)
        return exchange(self.path, method, params, source)
