"""The Python names and annotations for the schemas of an OpenRPC document."""

import keyword
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]

# The package has these names for a handle, an exception and a streaming call.
RENAMED = {"Workspace": "WorkspaceSpec", "Error": "ErrorInfo", "Stream": "OutputStream"}
SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}


@dataclass(frozen=True)
class Member:
    """A field of an object, or a parameter of a method."""

    json_name: str
    schema: Schema
    required: bool

    @property
    def name(self) -> str:
        # Python has the bytes themselves, and not their encoding.
        name = self.json_name.replace("base64", "data")
        return name + "_" if keyword.iskeyword(name) else name

    @property
    def nullable(self) -> bool:
        return "anyOf" in self.schema


class Schemas:
    """The methods and the shared schemas of a document."""

    def __init__(self, document: Schema) -> None:
        self.methods: dict[str, Schema] = {method["name"]: method for method in document["methods"]}
        self.shared: dict[str, Schema] = document["components"]["schemas"]
        self.sent = self._reachable([method["params"] for method in self.methods.values()])

    def _reachable(self, schema: object) -> set[str]:
        return {name for direct in _references(schema) for name in {direct, *self._reachable(self.shared[direct])}}

    def resolve(self, schema: Schema) -> Schema:
        return self.shared[_referent(schema)] if "$ref" in schema else schema

    def parameters(self, method: str) -> list[Member]:
        return [Member(p["name"], p["schema"], p.get("required", False)) for p in self.methods[method]["params"]]


def fields(schema: Schema) -> list[Member]:
    required = schema.get("required", [])
    return [Member(name, field, name in required) for name, field in schema.get("properties", {}).items()]


def annotation(schema: Schema, *, sent: bool, prefix: str = "") -> str:
    """Return the type for a schema, less its null. `prefix` goes before the name of a shared type."""
    match schema:
        case {"$ref": _}:
            return prefix + RENAMED.get(_referent(schema), _referent(schema))
        case {"anyOf": [value, {"type": "null"}]}:
            return annotation(value, sent=sent, prefix=prefix)
        case {"contentEncoding": "base64"}:
            return "bytes"
        case {"format": "date-time"}:
            return "datetime"
        case {"type": "array", "items": items}:
            return f"list[{annotation(items, sent=sent, prefix=prefix)}]"
        case {"type": "object", "additionalProperties": False} if "properties" not in schema:
            return "None"
        case {"type": "object"} if "properties" not in schema:
            values = schema.get("additionalProperties")
            element = annotation(values, sent=sent, prefix=prefix) if values else "Any"
            return f"{'Mapping' if sent else 'dict'}[str, {element}]"
        case {"type": str(kind)} if kind in SCALARS:
            return SCALARS[kind]
    raise ValueError(f"the generator has no Python type for the schema {schema}")


def _referent(schema: Schema) -> str:
    return str(schema["$ref"]).removeprefix("#/components/schemas/")


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict) and "$ref" in value:
        yield _referent(value)
    elif isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _references(element)
