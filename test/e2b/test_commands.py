import pytest
from e2b import CommandExitException, PtySize, Sandbox, SandboxException, TimeoutException

from servers import eventually

pytestmark = pytest.mark.both


def test_a_command_has_its_streams_and_its_status(sandbox):
    seen = []
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo $WORD; pwd >&2; exit 3", envs={"WORD": "né"}, cwd="/tmp", on_stdout=seen.append)
    assert (failure.value.stdout, failure.value.stderr, failure.value.exit_code) == ("né\n", "/tmp\n", 3)
    assert "".join(seen) == "né\n"


def test_long_output_comes_whole(sandbox):
    assert sandbox.commands.run("seq 2000000").stdout == "".join(f"{n}\n" for n in range(1, 2000001))


def test_a_background_command_outlives_its_stream(sandbox):
    started = sandbox.commands.run("read line; echo got $line", background=True, stdin=True)
    started.disconnect()
    assert [(p.pid, p.args[-1]) for p in sandbox.commands.list()] == [(started.pid, "read line; echo got $line")]
    again = sandbox.commands.connect(started.pid)
    sandbox.commands.send_stdin(started.pid, "it\n")
    assert again.wait().stdout == "got it\n"
    assert not sandbox.commands.kill(started.pid)


def test_a_kill_or_a_timeout_ends_a_command(sandbox):
    sleeper = sandbox.commands.run("sleep 1000", background=True)
    assert sleeper.kill()
    with pytest.raises(CommandExitException):
        sleeper.wait()
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 1000", timeout=0.5)
    eventually(lambda: sandbox.commands.list() == [])


def test_a_terminal_has_a_size(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=97))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"31 97\r\n" in b"".join(shown)


def test_a_sandbox_with_no_image_has_no_root(sandbox):
    with pytest.raises(SandboxException, match="has only one user"):
        sandbox.commands.run("id", user="root")


def test_an_image_has_users(helped):
    with Sandbox.create("debian:12") as sandbox:
        sandbox.files.write("note", "", user="dev")
        assert sandbox.commands.run("id -un; stat -c %U ~/note", user="dev").stdout == "dev\ndev\n"
        assert sandbox.commands.run("id -un", user="root").stdout == "root\n"
