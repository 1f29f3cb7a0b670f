import pytest
import servers

from agent_runner import AsyncClient, Client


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
    with servers.daemon_with_helper("system") as server:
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
