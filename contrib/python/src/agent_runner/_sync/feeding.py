# Code generated from _async/feeding.py by `make generate-python`. DO NOT EDIT.
"""Input that is too long for a call, and so is written while the command runs."""

from collections.abc import Generator
from contextlib import ExitStack, closing, suppress

from .._protocol import Message, Notification, Reply
from ..errors import Error, RequestConflictError
from . import system
from .job import Job

MAX_INLINE_INPUT = 4 << 20
"""The most input that goes into the call itself."""


def feed(messages: Generator[Message, None], job: Job, data: bytes) -> Generator[Message, None]:
    """Yield the steps of the call that runs `job`, and write `data` to that job meanwhile."""
    failures: list[Error] = []

    def write() -> None:
        try:
            job.write(data, eof=True)
        except RequestConflictError:
            pass  # The command has ended, or closed its stdin, without reading it all.
        except Error as error:
            failures.append(error)
            with suppress(Error):
                job.cancel()

    with ExitStack() as stack, closing(messages):
        for message in messages:
            if isinstance(message, Notification) and message.method == "job.started":
                system.in_background(write, until=stack)
            if isinstance(message, Reply) and failures:
                raise failures[0]
            yield message
