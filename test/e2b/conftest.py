import contextlib
import http.server
import importlib.metadata
import os
import socketserver
import subprocess
from dataclasses import dataclass

import pytest

import loopback
import servers

IS_OLD = importlib.metadata.version("e2b") == "2.31.0"


def pytest_configure(config):
    """Leave no way out, before any SDK or framework is imported. A test that names no daemon finds a closed port."""
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    tunnel = loopback.serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), loopback.Tunnel))
    proxy = f"http://127.0.0.1:{stack.enter_context(tunnel)}"
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    closed = f"127.0.0.1:{loopback.free_port()}"
    os.environ.update(
        E2B_API_URL="http://" + closed,
        E2B_SANDBOX_URL="http://" + closed,
        E2B_DOMAIN=closed,
        HTTP_PROXY=proxy,
        HTTPS_PROXY=proxy,
        NO_PROXY="127.0.0.1",
        HARBOR_TELEMETRY="0",
        HF_HUB_OFFLINE="1",
        LANGSMITH_TRACING_V2="false",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        OPENAI_AGENTS_DISABLE_TRACING="1",
    )


def pytest_collection_modifyitems(items):
    def runs_here(item):
        return item.get_closest_marker("both") or bool(item.get_closest_marker("old")) == IS_OLD

    items[:] = filter(runs_here, items)


@dataclass
class Runner:
    """A daemon that serves E2B's API."""

    server: servers.Server
    port: int

    def cli(self, *args):
        environment = {"AGENT_RUNNER_SOCKET": self.server.socket}
        return subprocess.check_output([servers.BIN / "agent-runner", *args], env=environment, text=True)

    def new_key(self):
        return self.cli("key", "create", "--kind", "e2b").strip()

    def take_clients(self, patch):
        """Point the SDKs here, with a key that has nothing yet."""
        patch.setenv("E2B_API_KEY", self.new_key())
        patch.setenv("E2B_API_URL", f"http://127.0.0.1:{self.port}")
        patch.setenv("E2B_SANDBOX_URL", f"http://127.0.0.1:{self.port}")
        return self


class Greeter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"outside")


@pytest.fixture(scope="session")
def outside():
    """The ports of two servers. The operator lets E2B's clients reach the first, and only other callers the second."""
    with (
        loopback.serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Greeter)) as offered,
        loopback.serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Greeter)) as withheld,
    ):
        yield offered, withheld


@pytest.fixture(scope="session")
def toolchains():
    """The setting that gives jails the current SDK's virtual environment, which has ipykernel."""
    python = servers.BIN / "tools/e2b/bin/python"
    prefixes = subprocess.check_output([python, "-c", "import sys; print([sys.prefix, sys.base_prefix])"], text=True)
    return f"[jail]\ntoolchains = {prefixes}"


@pytest.fixture(scope="session")
def plain_daemon(outside, toolchains):
    offered, withheld = (f"127.0.0.1:{port}" for port in outside)
    config = f"[network]\nallowed_hosts = {[offered, withheld]}\n[e2b]\nallowed_hosts = {[offered]}\n{toolchains}"
    port = loopback.free_port()
    with (
        servers.directory() as home,
        servers.daemon_in(home, flags=["--addr", f"127.0.0.1:{port}"], config=config) as s,
    ):
        yield Runner(s, port)


@pytest.fixture(scope="session")
def helped_daemon():
    port = loopback.free_port()
    config = f'[http]\naddr = "127.0.0.1:{port}"\n[e2b]\ndefault_image = "debian:12"'
    with servers.daemon_with_helper("debian:12", config) as server:
        yield Runner(server, port)


@pytest.fixture
def plain(plain_daemon, monkeypatch):
    """A daemon with no helper and no image."""
    return plain_daemon.take_clients(monkeypatch)


@pytest.fixture
def helped(helped_daemon, monkeypatch):
    """A daemon with the helper, and a small system as the image debian:12, which is also "base"."""
    return helped_daemon.take_clients(monkeypatch)


@pytest.fixture
def sandbox(plain):
    from e2b import Sandbox

    with Sandbox.create() as made:
        yield made
