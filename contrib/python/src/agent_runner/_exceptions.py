"""The exceptions that do not depend on the daemon's list of codes. Module `errors` exports them."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from .types import RunJobResult


class Error(Exception):
    """The base of all exceptions of this package."""


class UnreachableError(Error, ConnectionError):
    """No daemon could be reached at the socket, so the call has had no effect."""


class DisconnectedError(Error, ConnectionError):
    """The daemon hung up before it had answered, so the call may have had its effect."""


class ProtocolError(Error):
    """The daemon's answer is not what the API describes."""


class CommandFailedError(Error):
    """A command has ended with a signal, or with an exit code other than 0."""

    def __init__(self, result: RunJobResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        ending = self.result.signal or f"exit code {self.result.exit_code}"
        return f"{self.result.command.argv[0]} ended with {ending}\n{self.result.stderr.text[-2000:]}".rstrip()


class RunnerError(Error):
    """The daemon's account of a failure. Each code has a subclass.

    Programs should go by the class or by `code`. The `message` and the `hint` are for people, and may change.
    """

    _subclasses: ClassVar[dict[str, type[RunnerError]]] = {}

    def __init_subclass__(cls, *, code: str | None = None) -> None:
        if code:
            cls._subclasses[code] = cls

    def __init__(
        self, code: str, message: str, details: Mapping[str, str] | None = None, hint: str | None = None
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.details = dict(details or {})
        self.hint = hint
        self.result: RunJobResult | None = None
        """The job's result, if the exception comes from its `check`."""

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message

    @classmethod
    def of(
        cls, code: str, message: str, details: Mapping[str, str] | None = None, hint: str | None = None
    ) -> RunnerError:
        """Return the exception for a code. A code that is newer than this package gets its family's class."""
        kind = cls._subclasses.get(code) or cls._subclasses.get(code.partition(".")[0], RunnerError)
        return kind(code, message, details, hint)

    @property
    def os_error(self) -> OSError | None:
        """The built-in exception, such as `FileNotFoundError`, if a system call has failed in the sandbox."""
        number = getattr(errno, self.details.get("errno", ""), None)
        if not isinstance(number, int):
            return None
        return OSError(number, os.strerror(number), self.details.get("path") or self.details.get("argv0"))
