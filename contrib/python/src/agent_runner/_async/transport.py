"""The two ways in which the generated methods call the daemon."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, TypeVar

from .._protocol import Message
from .exchange import exchange
from .restarts import follow, outlasts_daemon
from .stream import AsyncStream
from .system import AsyncSource

Result = TypeVar("Result")


class AsyncTransport:
    """The way to one daemon."""

    def __init__(self, path: str) -> None:
        self.path = path

    async def call(
        self, method: str, params: Mapping[str, object], result: type[Result], source: AsyncSource = b""
    ) -> Result:
        stream: AsyncStream[object, Result] = AsyncStream(self.messages(method, params, source), {}, result)
        async with stream:
            return await stream.result()

    def stream(
        self, method: str, params: Mapping[str, object], events: Mapping[str, type], result: type[Result]
    ) -> AsyncStream[Any, Result]:
        return AsyncStream(self.messages(method, params), events, result)

    def messages(
        self, method: str, params: Mapping[str, object], source: AsyncSource = b""
    ) -> AsyncGenerator[Message, None]:
        if outlasts_daemon(method, params):
            return follow(self.path, method, params)
        return exchange(self.path, method, params, source)
