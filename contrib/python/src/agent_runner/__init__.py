"""Run commands in agent-runner's sandboxes, from Python.

Start with `Client` or `AsyncClient`. Module `types` has the parameters and results, and `errors` the exceptions.
"""

from . import errors, types
from ._async.client import AsyncClient
from ._async.job import AsyncJob
from ._async.sandbox import AsyncSandbox
from ._async.stream import AsyncStream
from ._async.workspace import AsyncWorkspace
from ._sync.client import Client
from ._sync.job import Job
from ._sync.sandbox import Sandbox
from ._sync.stream import Stream
from ._sync.workspace import Workspace
from ._version import __version__

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "AsyncSandbox",
    "AsyncStream",
    "AsyncWorkspace",
    "Client",
    "Job",
    "Sandbox",
    "Stream",
    "Workspace",
    "__version__",
    "errors",
    "types",
]
