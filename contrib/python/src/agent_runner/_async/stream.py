"""A call that has events before its result."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, Generic, Self, TypeVar, cast

from .._codec import decode
from .._protocol import Message, Notification, Reply
from ..errors import Error

Event = TypeVar("Event", covariant=True)
Result = TypeVar("Result", covariant=True)


class AsyncStream(Generic[Event, Result]):
    """A call under way. Iterate over it for its events, and then ask for its `result`.

    Use it as a context manager: to enter sends the call, and to leave hangs up. That cancels a job which the call has
    started and which has not ended.
    """

    def __init__(self, messages: AsyncGenerator[Message, None], events: Mapping[str, type], result: Any) -> None:
        self._messages = messages
        self._event_types = events
        self._result_type = result
        self._begun = False
        self._reply: Reply | None = None
        self._failure: Error | None = None

    async def __aenter__(self) -> Self:
        if not self._begun:
            await self._step()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while self._reply is None:
            match await self._step():
                case bytes(piece):
                    return cast(Event, piece)
                case Notification(method, params) if method in self._event_types:
                    return cast(Event, decode(self._event_types[method], params))
        raise StopAsyncIteration

    async def result(self) -> Result:
        """Wait for the call's result, and drop the events that have not been read."""
        while self._reply is None:
            await self._step()
        return cast(Result, decode(self._result_type, self._reply.result))

    async def aclose(self) -> None:
        """Hang up."""
        await self._messages.aclose()

    async def _step(self) -> Message:
        self._begun = True
        try:
            message = await anext(self._messages, None)
        except Error as error:
            self._failure = error
            raise
        if message is None:
            raise self._failure or ValueError("the stream was closed before its result")
        if isinstance(message, Reply):
            self._reply = message
            await self.aclose()
        return message
