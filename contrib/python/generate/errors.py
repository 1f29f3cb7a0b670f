"""The text of module `errors`."""

import re
from collections import Counter

from .schemas import Schemas

BASES = ["CommandFailedError", "DisconnectedError", "Error", "ProtocolError", "RunnerError", "UnreachableError"]


def errors_module(schemas: Schemas) -> str:
    codes: list[str] = schemas.shared["Code"]["enum"]
    families = [family for family, count in Counter(map(_family, codes)).items() if count > 1]
    classes = [_class(family, "RunnerError", f"Any code that starts with `{family}.`.") for family in families]
    for code in codes:
        base = _name(_family(code)) if _family(code) in families else "RunnerError"
        classes.append(_class(code, base, f"The code `{code}`."))
    return "\n".join(
        [
            '"""The exceptions, with one class for each error code. docs/jobs.md says what each code means."""',
            f"from ._exceptions import {', '.join(BASES)}",
            f"__all__ = {[*BASES, *map(_name, families + codes)]}",
            *classes,
        ]
    )


def _family(code: str) -> str:
    return code.partition(".")[0]


def _name(code: str) -> str:
    return "".join(word.title() for word in re.split("[._]", code)) + "Error"


def _class(code: str, base: str, summary: str) -> str:
    return f'class {_name(code)}({base}, code={code!r}):\n    """{summary}"""'
