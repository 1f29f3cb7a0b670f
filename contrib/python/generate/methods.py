"""The text of module `_async.methods`."""

import re
import textwrap
from collections.abc import Iterator

from .schemas import Member, Schema, Schemas, annotation, fields

HEAD = '''"""Each method of the API: once under its own name, and once more for the handle of what it acts on."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from types import NoneType
from typing import Any

from .. import types
from .stream import AsyncStream
from .system import AsyncSource
from .transport import AsyncTransport


class AsyncMethodGroup:
    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport


class AsyncHandle:
    def __init__(self, client: AsyncMethodTable, id: str) -> None:
        """Make the handle for an id. That makes no call."""
        self.id = id
        self.socket = client._transport.path
        self._client = client
        self._transport = client._transport

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"
'''

# The groups that have a handle, with the parameter that the handle fills in.
HANDLES = {"job": "job_id", "sandbox": "id", "workspace": "id"}
# A handle has nothing to create, and its own fork returns handles.
NOT_ON_HANDLES = ("create", "fork")
# These may be given by position even where they are optional.
POSITIONAL = ("id", "path")


def methods_module(schemas: Schemas) -> str:
    groups: dict[str, list[str]] = {}
    for name in schemas.methods:
        groups.setdefault(name.partition(".")[0], []).append(name)
    parts = [HEAD]
    for group, names in groups.items():
        body = [text for name in names for text in _forms(schemas, name, bound=None)]
        parts.append(_class(f"Async{group.title()}Methods(AsyncMethodGroup)", body))
    for group, key in HANDLES.items():
        names = [
            name
            for name in groups[group]
            if any(p.name == key for p in schemas.parameters(name)) and name.partition(".")[2] not in NOT_ON_HANDLES
        ]
        body = [text for name in names for text in _forms(schemas, name, bound=key)]
        parts.append(_class(f"AsyncBound{group.title()}Methods(AsyncHandle)", body))
    table = ["def __init__(self, transport: AsyncTransport) -> None:", "    self._transport = transport"]
    table += [f"    self.{group} = Async{group.title()}Methods(transport)" for group in groups]
    return "\n".join([*parts, _class("AsyncMethodTable", table)])


def _class(head: str, body: list[str]) -> str:
    text = "\n".join(body)
    if re.search(r"def list\(", text):  # In this class, that name is the method's.
        text = re.sub(r"\blist\[", "builtins.list[", text)
    return f"class {head}:\n{textwrap.indent(text, '    ')}"


def _forms(schemas: Schemas, name: str, bound: str | None) -> Iterator[str]:
    """Yield the Python methods for one of the API's: a plain call, a stream and an iterator, as far as it has them."""
    method, verb = schemas.methods[name], name.partition(".")[2]
    everything = schemas.parameters(name)
    parameters = [p for p in everything if p.name not in ("stream", bound)]
    members = [f"{bound!r}: self.id"] if bound else []
    members += [f"{p.json_name!r}: {p.name}" for p in parameters]
    result = _type(method["result"]["schema"], sent=False)
    result_class = "NoneType" if result == "None" else result
    events = {n["name"]: n["schema"] for n in method.get("x-notifications", [])}
    summary: str = method["summary"]

    def call(*more: str) -> str:
        return f"{name!r}, {{{', '.join([*members, *more])}}}"

    def stream(python_name: str, doc: str, *more: str) -> str:
        kinds = {event: _type(schema, sent=False) for event, schema in events.items() if event != "sandbox.data"}
        table = ", ".join(f"{event!r}: {kind}" for event, kind in kinds.items())
        returns = f"AsyncStream[{' | '.join(kinds.values()) or 'bytes'}, {result}]"
        body = f"return self._transport.stream({call(*more)}, {{{table}}}, {result_class})"
        return _function(f"def {python_name}({_signature(parameters)}) -> {returns}", doc, body)

    is_optional_stream = any(p.name == "stream" for p in everything)
    if "sandbox.ready" in events:
        head = f"async def {verb}({_signature(parameters, 'source: AsyncSource')}) -> {result}"
        yield _function(head, summary, f"return await self._transport.call({call()}, {result_class}, source)")
    elif events and not is_optional_stream:
        yield stream(verb, summary)
    else:
        body = f"{'' if result == 'None' else 'return '}await self._transport.call({call()}, {result_class})"
        yield _function(f"async def {verb}({_signature(parameters)}) -> {result}", summary, body)
    if is_optional_stream:
        yield stream(f"{verb}_stream", f"Call `{verb}`, and get its events before its result.", "'stream': True")
    if any(p.name == "cursor" for p in parameters):
        yield _pages(verb, parameters, schemas.resolve(method["result"]["schema"]))


def _pages(verb: str, parameters: list[Member], page: Schema) -> str:
    (rows,) = (member for member in fields(page) if member.schema.get("type") == "array")
    row = _type(rows.schema["items"], sent=False)
    arguments = ", ".join(f"{p.name}={p.name}" for p in parameters)
    body = f"""\
while True:
    page = await self.{verb}({arguments})
    for row in page.{rows.name}:
        yield row
    cursor = page.next_cursor
    if not cursor:
        return"""
    head = f"async def iter_{rows.name}({_signature(parameters)}) -> AsyncIterator[{row}]"
    return _function(head, f"Yield the {rows.name} on each page of `{verb}`. The limit is that of one page.", body)


def _function(head: str, doc: str, body: str) -> str:
    lines = textwrap.fill(f'"""{doc}"""', 112)
    return f"{head}:\n" + textwrap.indent(f"{lines}\n{body}", "    ")


def _signature(parameters: list[Member], *also_required: str) -> str:
    required = [f"{p.name}: {_type(p.schema, sent=True)}" for p in parameters if p.required]
    optional = {p.name: f"{p.name}: {_type(p.schema, sent=True)} | None = None" for p in parameters if not p.required}
    positional = [optional.pop(name) for name in POSITIONAL if name in optional]
    return ", ".join(["self", *required, *also_required, *positional, *(["*", *optional.values()] if optional else [])])


def _type(schema: Schema, *, sent: bool) -> str:
    return annotation(schema, sent=sent, prefix="types.")
