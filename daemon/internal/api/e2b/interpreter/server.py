"""Keep a Jupyter kernel for each context of the code interpreter.

Each connection brings one request, as a line of JSON. Its answer is a byte for the status, lines of JSON, and a NUL.
The program returns once a server listens, and that goes on in the background.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import queue
import select
import shlex
import site
import socket
import socketserver
import sys
import threading
import time
import uuid
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import ipykernel  # noqa: F401 - Without it there is no kernel, which is better said now.
import zmq
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

Json = dict[str, Any]

FOUND, INVALID, NOT_FOUND = b"+", b"!", b"?"
DIRECTORY = Path(os.environ.get("TMPDIR", "/tmp"), ".interpreter").absolute()
START_DIRECTORY = Path(sys.argv[1])
START_SECONDS = 120
LANGUAGES = {"js": "javascript", "ts": "typescript"}

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
}

# This runs in each Python kernel. It adds a table's columns, and the value of a list or a dict, to their results.
PYTHON_FORMATTERS = """
import json
from IPython import get_ipython
from IPython.core.formatters import JSONFormatter

def plain(value):
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None

def columns(table):
    rows = json.loads(table.to_json(orient="values", date_format="iso", double_precision=15, default_handler=str))
    return {str(name): [row[i] for row in rows] for i, name in enumerate(table.columns)}

display = get_ipython().display_formatter
tables = JSONFormatter(parent=display, format_type="e2b/data", print_method="_repr_e2b_data_")
display.formatters["e2b/data"] = tables
for module in ("pandas", "pandas.core.frame"):
    tables.for_type_by_name(module, "DataFrame", columns)
for kind in (list, dict):
    display.formatters["application/json"].for_type(kind, plain)
"""

# These run in a Python kernel around code that has variables of its own.
SET_VARIABLES = """
import os, sys
sys._outer_variables = {name: os.environ[name] for name in variables if name in os.environ}
os.environ.update(variables)
"""
RESTORE_VARIABLES = """
import os, sys
for name in variables:
    os.environ.pop(name, None)
os.environ.update(sys._outer_variables)
"""


class RefusedError(Exception):
    """A request cannot be carried out."""

    def __init__(self, status: bytes, message: str) -> None:
        super().__init__(message)
        self.status = status


class KernelDiedError(Exception):
    """A kernel's process has ended."""


def kernel_for(language: str) -> str:
    """Return the name of an installed kernel for a language."""
    if language == "python":
        return "python3"
    specs = KernelSpecManager().get_all_specs()
    languages = {name: spec["spec"]["language"].lower() for name, spec in specs.items()}
    for name in sorted(specs):
        if language in (name, languages[name]):
            return name
    installed = ", ".join(sorted(set(languages.values())))
    raise RefusedError(
        INVALID, f"the language {language!r} is not supported: the sandbox has Jupyter kernels for {installed}"
    )


def aside(program: str, **names: object) -> str:
    """Return Python code that runs a program, and leaves nothing among the user's names."""
    return f"__import__('builtins').exec({program!r}, {names!r})"


def around(language: str, variables: dict[str, str]) -> tuple[str, str]:
    """Return the code that gives a kernel some variables, and the code that undoes that."""
    if language == "python":
        return aside(SET_VARIABLES, variables=variables), aside(RESTORE_VARIABLES, variables=list(variables))
    if language == "bash":
        names, settings = shlex.join(variables), shlex.join(f"{name}={value}" for name, value in variables.items())
        return f"_outer_variables=$(declare -p {names}); export {settings}", f'unset {names}; eval "$_outer_variables"'
    raise RefusedError(INVALID, f"envs is not supported for {language}; give them to the sandbox")


def result_of(data: Json, *, is_main: bool) -> Json:
    """Return the event for a value that a kernel shows."""
    result = {FORMATS[kind]: value for kind, value in data.items() if kind in FORMATS}
    text = result.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        result["text"] = text[1:-1]  # Clients expect a string without its quotes.
    extra = {kind: value for kind, value in data.items() if kind not in FORMATS}
    return {"type": "result", **result, "extra": extra, "is_main_result": is_main}


def event_of(message: Json) -> Json | None:
    """Return what a client is told of a kernel's message."""
    kind, content = message["msg_type"], message["content"]
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind in ("execute_result", "display_data", "update_display_data"):
        return result_of(content["data"], is_main=kind == "execute_result")
    if kind == "error":
        return {
            "type": "error",
            "name": content["ename"],
            "value": content["evalue"],
            "traceback": "\n".join(content["traceback"]),
        }
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    return None


class Context:
    """One kernel, which runs one piece of code at a time. It starts when it is needed, and again after its end."""

    def __init__(self, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, str(START_DIRECTORY / Path(cwd).expanduser())
        self.kernel = kernel_for(language)
        self.turn = threading.Lock()
        self.manager: KernelManager | None = None
        self.client: BlockingKernelClient

    def describe(self) -> Json:
        """Return what a client knows of the context."""
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def start(self) -> KernelManager:
        """Return a kernel that answers. The turn must be held."""
        if self.manager and self.manager.is_alive():
            return self.manager
        self.stop()
        if not Path(self.cwd).is_dir():
            raise RefusedError(INVALID, f"cwd: there is no directory {self.cwd!r}")
        stem = str(DIRECTORY / uuid.uuid4().hex[:8])
        manager = KernelManager(kernel_name=self.kernel, transport="ipc", ip=stem, connection_file=stem + ".json")
        is_python = self.language == "python"
        manager.start_kernel(
            cwd=self.cwd, extra_arguments=["--colors=nocolor", "--HistoryManager.enabled=False"] if is_python else []
        )
        self.manager, self.client = manager, manager.blocking_client()
        self.client.context.setsockopt(zmq.RCVHWM, 0)  # A full queue would drop output.
        self.client.start_channels(stdin=False, hb=False)
        try:
            self.client.wait_for_ready(START_SECONDS)
        except RuntimeError:
            self.stop()
            raise
        if is_python:
            self.run_unseen(aside(PYTHON_FORMATTERS))
        return manager

    def kill(self) -> None:
        """End whatever code has the turn, by ending its kernel."""
        if manager := self.manager:
            with contextlib.suppress(RuntimeError):  # It has ended already.
                manager.signal_kernel(9)

    def stop(self) -> None:
        """Free the kernel. The turn must be held."""
        if self.manager:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)
            self.manager = None

    def spell(self, code: str) -> str:
        """Return what the kernel is sent for some code. Bash's kernel types it at a prompt, where tabs and ! act."""
        if self.language != "bash":
            return code
        script = DIRECTORY / f"{uuid.uuid4().hex[:8]}.sh"
        script.write_text(f"command -p rm {shlex.quote(str(script))}; {code}\n", encoding="utf-8")
        return f". {shlex.quote(str(script))}"

    def run_unseen(self, code: str) -> None:
        """Queue any code, so that it is neither shown nor counted."""
        if code:
            self.client.execute(self.spell(code), silent=True, stop_on_error=False)

    def execute(self, code: str, variables: dict[str, str]) -> Generator[Json | None, None, None]:
        """Yield the events of some code, and None after each quiet moment. To close this interrupts the code."""
        before, after = around(self.language, variables) if variables else ("", "")
        while not self.turn.acquire(timeout=0.1):
            yield None
        try:
            manager = self.start()
            yield None
            self.run_unseen(before)
            sent = self.client.execute(self.spell(code), allow_stdin=False, stop_on_error=False)
            self.run_unseen(after)
            try:
                yield from self.follow(manager, sent)
            except GeneratorExit:
                manager.interrupt_kernel()
                raise
        except KernelDiedError:
            self.stop()
            why = "the kernel has ended, perhaps for lack of memory; the context starts anew with the next code"
            yield {"type": "error", "name": "KernelDied", "value": why, "traceback": ""}
        finally:
            self.turn.release()

    def follow(self, manager: KernelManager, sent: str) -> Iterator[Json | None]:
        """Yield as execute does, until the kernel has finished a request."""
        while self.client.shell_channel.msg_ready():  # The replies say nothing that the events do not.
            self.client.get_shell_msg()
        while True:
            try:
                message = self.client.get_iopub_msg(timeout=0.1)
            except queue.Empty:
                if not manager.is_alive():
                    raise KernelDiedError from None
                yield None
                continue
            is_ours = message["parent_header"].get("msg_id") == sent
            if is_ours and message["content"].get("execution_state") == "idle":
                return
            yield event_of(message) if is_ours else None


class Contexts:
    """All contexts, with one default for each language."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_id: dict[str, Context] = {}
        self.defaults: dict[str, Context] = {}

    def find(self, context_id: str) -> Context:
        """Return the context with an id."""
        if context := self.by_id.get(context_id):
            return context
        raise RefusedError(NOT_FOUND, f"the context {context_id!r} was not found")

    def default(self, language: str) -> Context:
        """Return the context for code that names none."""
        with self.lock:
            if language not in self.defaults or self.defaults[language].id not in self.by_id:
                context = self.defaults[language] = Context(language, ".")
                self.by_id[context.id] = context
            return self.defaults[language]


contexts = Contexts()


def language_in(body: Json) -> str:
    """Return the usual name of a request's language."""
    language: str = body.get("language", "python").lower()
    return LANGUAGES.get(language, language)


class Handler(socketserver.StreamRequestHandler):
    """Answer one request."""

    begun = False

    def handle(self) -> None:
        """Call the method for the request's action."""
        request = json.loads(self.rfile.readline())
        try:
            getattr(self, "do_" + request["action"])(request["body"], request.get("context", ""))
            self.send(FOUND, None)
        except Exception as error:
            status = error.status if isinstance(error, RefusedError) else INVALID
            self.send(
                status,
                {"type": "error", "name": type(error).__name__, "value": str(error), "traceback": ""}
                if self.begun
                else {"message": str(error)},
            )
        self.wfile.write(b"\0")

    def send(self, status: bytes, value: Json | list[Json] | None) -> None:
        """Send the status unless that has been done, and then any value."""
        self.wfile.write(
            (b"" if self.begun else status) + (b"" if value is None else json.dumps(value).encode() + b"\n")
        )
        self.begun = True

    def do_execute(self, body: Json, _: str) -> None:
        """Run code until it ends, or the client hangs up."""
        context = contexts.find(body["context_id"]) if "context_id" in body else contexts.default(language_in(body))
        with contextlib.closing(context.execute(body["code"], body.get("env_vars", {}))) as events:
            for event in events:
                if select.select([self.request], [], [], 0)[0]:
                    return
                self.send(FOUND, event)

    def do_list(self, _body: Json, _: str) -> None:
        """Describe all contexts."""
        self.send(FOUND, [context.describe() for context in list(contexts.by_id.values())])

    def do_create(self, body: Json, _: str) -> None:
        """Make a context, and start its kernel."""
        context = Context(language_in(body), body.get("cwd", "."))
        context.start()
        contexts.by_id[context.id] = context
        self.send(FOUND, context.describe())

    def do_restart(self, _: Json, context_id: str) -> None:
        """End a context's code, and forget its state."""
        context = contexts.find(context_id)
        context.kill()
        with context.turn:
            context.stop()

    def do_remove(self, body: Json, context_id: str) -> None:
        """End a context."""
        self.do_restart(body, context_id)
        contexts.by_id.pop(context_id, None)


def main() -> None:
    """Leave a server running, unless there is one."""
    DIRECTORY.mkdir(mode=0o700, exist_ok=True)
    os.chdir(DIRECTORY)  # The path of a socket must be short.
    with Path("lock").open("w") as lock, socket.socket(socket.AF_UNIX) as probe:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if probe.connect_ex("socket") == 0:
            return
        Path("socket").unlink(missing_ok=True)
        socketserver.UnixStreamServer.request_queue_size = socket.SOMAXCONN
        server = socketserver.ThreadingUnixStreamServer("socket", Handler)
    with contextlib.suppress(
        OSError
    ):  # A kernel finds what pip installs for its user only if this was there at its start.
        Path(site.getusersitepackages()).mkdir(parents=True, exist_ok=True)
    contexts.default("python")
    if os.fork():
        return
    os.setsid()
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(0, 1)  # Kernels repeat there what their programs print.
    os.dup2(log, 2)
    server.serve_forever()


if __name__ == "__main__":
    main()
