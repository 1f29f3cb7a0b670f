"""Conversion between the dataclasses of module `types` and JSON values."""

import base64
import dataclasses
import functools
import os
from collections.abc import Mapping
from datetime import datetime
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ._exceptions import ProtocolError


def encode(value: object, name: str = "") -> object:
    """Return the JSON value for the member `name` of an object. A member that is None is left out."""
    is_bytes = isinstance(value, bytes | bytearray | memoryview)
    if name.endswith("base64") and not is_bytes:
        raise TypeError(f"data must be bytes, not {type(value).__name__}")
    match value:
        case bytes() | bytearray() | memoryview():
            text = base64.b64encode(value).decode()
            # Any other member would take the encoding for text. The object is the form of a binary file.
            return text if name.endswith("base64") else {"base64": text}
        case datetime():
            if value.tzinfo is None:
                raise ValueError(f"{name} needs a time zone")
            return value.isoformat()
        case os.PathLike():
            return os.fspath(value)
        case list() | tuple():
            return [encode(element) for element in value]
        case Mapping():
            return {key: encode(element) for key, element in value.items()}
        case _ if dataclasses.is_dataclass(value):
            return encode_members({_json_name(f): getattr(value, f.name) for f in dataclasses.fields(value)})
    return value


def encode_members(members: Mapping[str, object]) -> dict[str, object]:
    """Return the JSON object for a call's parameters, or for the fields of a dataclass."""
    return {name: encode(value, name) for name, value in members.items() if value is not None}


def decode(kind: Any, value: object) -> Any:
    """Return a JSON value as the type `kind`. It ignores unknown fields, and keeps an enumeration's unknown values."""
    try:
        return _decode(kind, value)
    except (TypeError, ValueError) as error:
        raise ProtocolError(f"the daemon's answer is no {kind.__name__}: {error}") from error


def _decode(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if kind is NoneType:
        return None
    if origin in (Union, UnionType):
        if value is None and NoneType in arguments:
            return None
        # The only union of two shapes is a file, which is text or an object.
        objects = [option for option in arguments if dataclasses.is_dataclass(option)]
        return _decode(objects[0] if objects and isinstance(value, dict) else arguments[0], value)
    if origin is Literal:
        return _expect(str, value)
    if origin is list:
        return [_decode(arguments[0], element) for element in _expect(list, value)]
    if origin in (dict, Mapping):
        return {key: _decode(arguments[1], element) for key, element in _expect(dict, value).items()}
    if kind is bytes:
        return base64.b64decode(value)
    if kind is datetime:
        return datetime.fromisoformat(value)
    if kind is float:
        return float(value)
    if kind in (str, int, bool):
        return _expect(kind, value)
    members = _expect(dict, value)
    return kind(**{name: _decode(hint, members[key]) for key, name, hint in _fields(kind) if key in members})


def _expect(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"it has a {type(value).__name__} in place of a {kind.__name__}")
    return value


@functools.cache
def _fields(kind: type) -> list[tuple[str, str, Any]]:
    hints = get_type_hints(kind)
    return [(_json_name(field), field.name, hints[field.name]) for field in dataclasses.fields(kind)]


def _json_name(field: dataclasses.Field[Any]) -> str:
    return str(field.metadata.get("json", field.name))
