"""The short forms in which the handles take a command."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypedDict

from .types import Command


class CommandOptions(TypedDict, total=False):
    """The keyword arguments that go with a command in a sandbox. The timeout is in seconds, and 0 is none."""

    cwd: str | None
    env: Mapping[str, str] | None
    user: str | None
    stdin: str | bytes | None
    timeout: float | None


def command_of(command: str | list[str] | Command, **changes: Any) -> Command:
    """Return the Command for a shell string or an argv, with the changes that are not None."""
    if isinstance(command, str):
        command = Command(shell=command)
    elif not isinstance(command, Command):
        command = Command(argv=list(command))
    return dataclasses.replace(command, **{name: value for name, value in changes.items() if value is not None})


def split_options(
    command: str | list[str] | Command, options: CommandOptions
) -> tuple[Command, bytes | None, int | None]:
    """Return the command with its options, and apart from it the input and the timeout in milliseconds."""
    if unknown := options.keys() - CommandOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    rest: dict[str, Any] = dict(options)
    stdin, timeout = rest.pop("stdin", None), rest.pop("timeout", None)
    return (
        command_of(command, **rest),
        stdin.encode() if isinstance(stdin, str) else stdin,
        None if timeout is None else math.ceil(timeout * 1000),
    )
