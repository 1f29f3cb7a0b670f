"""The short forms in which the handles take a command."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypedDict

from .types import Command, JobOptions, Policy, RunJobRequest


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


def request_of(command: str | list[str] | Command, options: JobOptions) -> RunJobRequest:
    """Return the request for a job. To give a shell string is to allow one, unless the policy says otherwise."""
    request = RunJobRequest(command=command_of(command), **options)
    policy = request.policy or Policy()
    if isinstance(command, str) and policy.allow_shell is None:
        return dataclasses.replace(request, policy=dataclasses.replace(policy, allow_shell=True))
    return request


def split_options(
    command: str | list[str] | Command, options: CommandOptions
) -> tuple[Command, bytes | None, int | None]:
    """Return the command with its options, and apart from it the input and the timeout in milliseconds."""
    if unknown := options.keys() - CommandOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    rest: dict[str, Any] = dict(options)
    stdin, timeout = rest.pop("stdin", None), rest.pop("timeout", None)
    if not isinstance(stdin, str | bytes | None):
        raise TypeError(f"stdin must be text or bytes, not {type(stdin).__name__}")
    return (
        command_of(command, **rest),
        stdin.encode() if isinstance(stdin, str) else stdin,
        None if timeout is None else math.ceil(timeout * 1000),
    )
