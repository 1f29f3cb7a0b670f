"""The synchronous client is the asynchronous one without its keywords."""

import re

REPLACEMENTS = {
    r"\basync (def|with|for)\b": r"\1",
    r"\bawait ": "",
    r"\bStopAsyncIteration\b": "StopIteration",
    r"\bAsync(?=[A-Z])": "",
    r"\b__a(enter|exit|iter|next)__\b": r"__\1__",
    r"\ba(next|close|closing)\b": r"\1",
}


def blocking_copy(source: str) -> str:
    for pattern, replacement in REPLACEMENTS.items():
        source = re.sub(pattern, replacement, source)
    return source
