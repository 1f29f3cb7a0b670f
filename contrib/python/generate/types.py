"""The text of module `types`."""

from .schemas import RENAMED, Member, Schema, Schemas, annotation, fields

HEAD = '''"""The parameters, results and events of the API. docs/api.md says what each field means.

A field that is None is not sent. A newer daemon may answer with a value that a Literal here lacks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias, TypedDict

from ._outcome import JobOutcome
'''

# These carry a transfer's framing, which callers never see.
HIDDEN = ("Ready", "DataHeader")
# The repr of a dataclass leaves these out, so that they stay out of logs and tracebacks.
CONFIDENTIAL = {("Secret", "value"), ("NewKey", "key")}
# In a result, the daemon leaves out a field that has its zero value.
ZEROS = {"boolean": "default=False", "integer": "default=0", "array": "default_factory=list"}


def types_module(schemas: Schemas) -> str:
    enumerations, classes = [], []
    for name, schema in sorted(schemas.shared.items()):
        python_name = RENAMED.get(name, name)
        if "enum" in schema:
            enumerations.append(f"{python_name}: TypeAlias = Literal{schema['enum']}")
        elif "oneOf" in schema:
            _, binary = schema["oneOf"]
            classes.append(_dataclass(f"Binary{name}", binary, sent=True))
            classes.append(f"{name}: TypeAlias = str | bytes | Binary{name}")
        elif name not in HIDDEN:
            classes.append(_dataclass(python_name, schema, sent=name in schemas.sent))
    options = [
        _options("JobOptions", fields(schemas.shared["RunJobRequest"])),
        _options("SandboxOptions", schemas.parameters("sandbox.create")),
        _options("WorkspaceOptions", schemas.parameters("workspace.create")),
    ]
    return "\n".join([HEAD, *enumerations, *classes, *options])


def _dataclass(name: str, schema: Schema, *, sent: bool) -> str:
    base = "(JobOutcome)" if name == "RunJobResult" else ""
    lines = ["@dataclass(frozen=True, slots=True, kw_only=True)", f"class {name}{base}:"]
    # Each call has its own connection, so an event's request_id says nothing.
    lines += [f"    {_field(name, member, sent=sent)}" for member in fields(schema) if member.name != "request_id"]
    return "\n".join(lines)


def _field(owner: str, member: Member, *, sent: bool) -> str:
    kind, arguments = annotation(member.schema, sent=sent), []
    zero = None if sent else ZEROS.get(member.schema.get("type", ""))
    if not member.required:
        arguments.append(zero or "default=None")
    if member.nullable or not (member.required or zero):
        kind += " | None"
    if (owner, member.name) in CONFIDENTIAL:
        arguments.append("repr=False")
    if member.name != member.json_name:
        arguments.append(f"metadata={ {'json': member.json_name} }")
    match arguments:
        case []:
            return f"{member.name}: {kind}"
        case [only] if only.startswith("default="):
            return f"{member.name}: {kind} = {only.removeprefix('default=')}"
    return f"{member.name}: {kind} = field({', '.join(arguments)})"


def _options(name: str, members: list[Member]) -> str:
    """Return the type of the keyword arguments that a short form of the client passes on."""
    optional = [member for member in members if not member.required and member.name != "stream"]
    lines = [f"    {member.name}: {annotation(member.schema, sent=True)} | None" for member in optional]
    return "\n".join([f"class {name}(TypedDict, total=False):", *lines])
