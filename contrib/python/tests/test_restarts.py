"""A daemon that goes away in the middle of a call."""

import pytest
import servers

from agent_runner import Client, Job, errors

SCRIPT = "echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 5"


@pytest.fixture
def sandbox(helped_daemon):
    with Client(helped_daemon.socket).create_sandbox() as made:
        yield made


@pytest.mark.parametrize("ending", ["stop", "kill"])
@pytest.mark.parametrize("attached", [False, True])
def test_a_stream_goes_on_with_the_next_daemon(helped_daemon, sandbox, ending, attached):
    with sandbox.start(SCRIPT).attach() if attached else sandbox.stream(SCRIPT) as stream:
        assert next(stream).data == b"before\n"
        getattr(helped_daemon, ending)()
        helped_daemon.start()
        sandbox.upload("go", b"")
        assert b"".join(chunk.data for chunk in stream) == b"after\n"
        assert stream.result().exit_code == 5


def test_leaving_a_stream_after_a_restart_still_cancels(helped_daemon, sandbox):
    with sandbox.stream("echo before; until [ -e go ]; do sleep 0.05; done; echo after; sleep 900") as stream:
        job = Job(Client(sandbox.socket), next(stream).job_id)
        helped_daemon.stop()
        helped_daemon.start()
        sandbox.upload("go", b"")
        assert next(stream).data == b"after\n"
    assert job.get().status == "cancelled"


def test_a_call_that_no_daemon_takes_over_says_that_it_was_cut_off(monkeypatch):
    monkeypatch.setattr("agent_runner._sync.restarts.RESTART_SECONDS", 0.1)
    with servers.directory() as home, servers.daemon_in(home) as daemon:
        with Client(daemon.socket).create_sandbox().stream(SCRIPT) as stream:
            next(stream)
            daemon.kill()
            with pytest.raises(errors.DisconnectedError, match=r"hung up during sandbox\.exec"):
                stream.result()
        daemon.start()  # It removes what the killed one has left.
