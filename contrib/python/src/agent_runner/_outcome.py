"""The methods of a job's result."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING, cast

from ._exceptions import CommandFailedError, RunnerError

if TYPE_CHECKING:
    from .types import RunJobResult


class JobOutcome:
    """The base of `RunJobResult`, whose fields are generated."""

    __slots__ = ()

    @property
    def returncode(self) -> int | None:
        """The exit code, or 128 and the signal's number as in a shell. It is None until a command has ended."""
        result = cast("RunJobResult", self)
        if result.signal is None:
            return result.exit_code
        # Real-time signals have only a number.
        return 128 + (signal.Signals.__members__.get(result.signal) or int(result.signal.removeprefix("SIG")))

    def check(self) -> RunJobResult:
        """Return this result, unless the job has failed.

        A denial, a timeout or any other `error` raises its `RunnerError`. A command that has ended by itself raises
        `CommandFailedError`, unless its exit code is 0.
        """
        result = cast("RunJobResult", self)
        if result.error:
            failure = RunnerError.of(result.error.code, result.error.message, result.error.details, result.error.hint)
            failure.result = result
            raise failure
        if result.exit_code or result.signal:
            raise CommandFailedError(result)
        return result
