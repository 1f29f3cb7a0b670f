"""The generator of the package's types, errors and methods, and of its synchronous half."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from .blocking import blocking_copy
from .errors import errors_module
from .methods import methods_module
from .schemas import Schemas
from .types import types_module

PACKAGE = Path(__file__).parent.parent / "src" / "agent_runner"
WRITTEN_TWICE = ("__init__.py", "system.py")
# These rules sort imports, and shorten what only asynchronous code has to spell out.
TIDYING = "I,F401,RUF022,C416,SIM117,UP028"


def generate(document: dict[str, Any]) -> dict[Path, str]:
    """Return the text of each generated file, for the result of rpc.discover."""
    schemas = Schemas(document)
    described = {
        "_version.py": f"__version__ = {json.dumps(document['info']['version'])}\n",
        "types.py": types_module(schemas),
        "errors.py": errors_module(schemas),
        "_async/methods.py": methods_module(schemas),
    }
    asynchronous = {path.name: path.read_text() for path in (PACKAGE / "_async").glob("*.py")}
    asynchronous["methods.py"] = described["_async/methods.py"]
    files = {name: _header("rpc.discover") + text for name, text in described.items()}
    for name, text in asynchronous.items():
        if name not in WRITTEN_TWICE:
            files[f"_sync/{name}"] = _header(f"_async/{name}") + blocking_copy(text)
    return {PACKAGE / name: _tidy(PACKAGE / name, text) for name, text in files.items()}


def _header(source: str) -> str:
    return f"# Code generated from {source} by `make generate-python`. DO NOT EDIT.\n"


def _tidy(path: Path, text: str) -> str:
    for action in (["check", "--fix-only", "--unsafe-fixes", "--select", TIDYING], ["format"]):
        command = [sys.executable, "-m", "ruff", *action, "--quiet", "--no-cache", "--stdin-filename", str(path)]
        text = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout
    return text
