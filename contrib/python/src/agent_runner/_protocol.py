"""The messages on the daemon's socket. Nothing here reads or writes."""

import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._codec import decode, encode_members
from ._exceptions import DisconnectedError, ProtocolError, RunnerError, UnreachableError
from .types import ErrorInfo

DEFAULT_SOCKET = "/run/agent-runner/agent-runner.sock"

PIECE_BYTES = 256 << 10
"""The most that is read or written at once."""

RETRY_PAUSE = 0.02
"""The seconds for which a client lets a daemon be, before it connects again."""


@dataclass(frozen=True, slots=True)
class Sent:
    """The mark that a call has been sent."""


@dataclass(frozen=True, slots=True)
class Notification:
    method: str
    params: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Reply:
    result: object


Message = Sent | Notification | bytes | Reply
"""A step of a call. Bytes are a piece of a download."""


def find_socket(named: str | os.PathLike[str] | None) -> str:
    """Return the socket that is named, or else the one in AGENT_RUNNER_SOCKET, or else the installed daemon's."""
    return os.path.abspath(named or os.environ.get("AGENT_RUNNER_SOCKET") or DEFAULT_SOCKET)


def new_job_id() -> str:
    return "job_" + secrets.token_hex(16)


def request(method: str, params: Mapping[str, object]) -> bytes:
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": encode_members(params)}
    text = json.dumps(message, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    try:
        return text.encode() + b"\n"
    except UnicodeEncodeError:
        # That exception would carry the whole call, with its secrets.
        raise ValueError(f"a string in the call of {method} is not valid Unicode: send such data as bytes") from None


def data_header(count: int) -> bytes:
    """Return the line that announces the next piece of an upload. A count of 0 ends the upload."""
    return b'{"jsonrpc":"2.0","method":"sandbox.data","params":{"bytes":%d}}\n' % count


def parse(line: bytes) -> Notification | Reply:
    """Return the message on a line, or raise the error that it holds."""
    try:
        message = json.loads(line)
    except ValueError:
        message = None
    match message:
        case {"result": result}:
            return Reply(result)
        case {"method": str(method), "params": dict(params)}:
            return Notification(method, params)
        case {"error": {"data": data}}:
            error: ErrorInfo = decode(ErrorInfo, data)
            raise RunnerError.of(error.code, error.message, error.details, error.hint)
    raise ProtocolError(f"the answer is not agent-runner's JSON-RPC: {line[:80]!r}")


def unreachable(path: str, cause: OSError) -> UnreachableError:
    hint = "start `agent-runner serve --socket PATH`, and put that path into AGENT_RUNNER_SOCKET"
    if isinstance(cause, PermissionError):
        hint = "join the socket's group, which is agent-runner for the installed daemon, and log in again"
    return UnreachableError(f"cannot reach the daemon at {path}: {cause.strerror or cause}\nhint: {hint}")


def is_cut_off(error: Exception) -> bool:
    """Report whether a call has ended with its daemon, and not with its job."""
    if isinstance(error, RunnerError):
        return "true" in (error.details.get("attach"), error.details.get("retry"))
    return isinstance(error, DisconnectedError)
