import os
import shutil
import subprocess
from pathlib import Path

import pytest
import servers

from agent_runner import AsyncClient, Client

SYSTEM_PROGRAMS = """
    sh bash env cat ls rm rmdir mkdir mktemp touch chmod chown ln find grep wc printf sleep ps id whoami
    uname tar gzip stat mv
    perl adduser useradd userdel usermod groupadd gpasswd chfn
""".split()  # noqa: SIM905


@pytest.fixture(autouse=True, scope="session")
def no_outside():
    """Keep a client that names no socket from the machine's own daemon, and LangChain from sending traces."""
    with pytest.MonkeyPatch.context() as patch, servers.directory() as empty:
        patch.setenv("AGENT_RUNNER_SOCKET", str(empty / "sock"))
        patch.setenv("LANGSMITH_TRACING_V2", "false")
        yield


@pytest.fixture(scope="session")
def daemon():
    with servers.directory() as home, servers.daemon_in(home) as server:
        yield server


@pytest.fixture(scope="session")
def helped_daemon():
    """A daemon with the root helper, and the image "system"."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to start the helper")
    missing = [name for name in SYSTEM_PROGRAMS if not shutil.which(name, path=servers.SYSTEM_PATH)]
    if missing or not Path("/etc/debian_version").exists():
        pytest.skip(f"needs Debian with the programs that go into the image; missing: {missing}")
    with servers.directory() as scratch:
        probe = "mkfs.ext4 -q disk 8M; mount -o loop disk .; mkdir a b; mount -t overlay -o lowerdir=a:b overlay a"
        if subprocess.run(["unshare", "--mount", "sh", "-ec", probe], cwd=scratch).returncode:
            pytest.skip("needs ext4 on loop devices, and overlays")
    with servers.directory() as root:
        script = Path(__file__).with_name("system-root.sh")
        subprocess.run(["sh", script, *SYSTEM_PROGRAMS], cwd=root, env={"PATH": servers.SYSTEM_PATH}, check=True)
        with servers.daemon_with_helper(root) as server:
            yield server


@pytest.fixture
def client(daemon):
    return Client(daemon.socket)


@pytest.fixture
def async_client(daemon):
    return AsyncClient(daemon.socket)


@pytest.fixture
def sandbox(client):
    with client.create_sandbox() as made:
        yield made


@pytest.fixture
async def async_sandbox(async_client):
    async with await async_client.create_sandbox() as made:
        yield made
