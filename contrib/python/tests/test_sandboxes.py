import hashlib
import io
import itertools
import random
import signal
import subprocess
import sys
import tarfile

import pytest
from servers import eventually

from agent_runner import Client, Job, Sandbox, errors
from agent_runner.types import Backend, Limits, OutputChunk, Progress

# This is more than a call can hold.
LONG = random.Random(1).randbytes(1 << 20) * 33


def test_a_sandbox_keeps_its_state_until_the_end_of_its_block(client):
    with client.create_sandbox(metadata={"test": "state"}, env={"A": "a"}) as sandbox:
        sandbox.run("mkdir sub; echo kept >/tmp/note").check()
        same = Sandbox(client, sandbox.id)
        result = same.run("cat - /tmp/note; echo $A$B $PWD", stdin="in\n", env={"B": "b"}, cwd="sub")
        assert result.stdout.text == "in\nkept\nab /workspace/sub\n"
        assert [info.id for info in client.sandbox.iter_sandboxes(metadata={"test": "state"})] == [sandbox.id]
    with pytest.raises(errors.NotFoundError):
        sandbox.info()


def test_a_timeout_is_in_seconds_and_0_is_none(client):
    with client.create_sandbox(limits=Limits(timeout_ms=1)) as sandbox:
        assert sandbox.run("sleep 0.1", timeout=0).status == "completed"
        assert sandbox.run("sleep 0.1", timeout=90).status == "completed"
        assert sandbox.run("sleep 900", timeout=0.0001).status == "timed_out"
        with pytest.raises(errors.RequestInvalidError, match="timeout_ms"):
            sandbox.run("true", timeout=-1)


def test_an_unknown_option_is_refused(sandbox):
    with pytest.raises(TypeError, match="timeuot"):
        sandbox.run("true", timeuot=None)


def test_input_of_any_length_goes_in_while_output_comes_out(sandbox):
    with sandbox.stream(["cat"], stdin=LONG) as stream:
        assert b"".join(chunk.data for chunk in stream) == LONG


@pytest.mark.parametrize(
    ("command", "status"),
    [(["head", "-c1"], "completed"), ("exec <&-; sleep 0.2", "completed"), (["absent"], "setup_failed")],
)
def test_a_command_need_not_read_its_long_input(sandbox, command, status):
    assert sandbox.run(command, stdin=LONG).status == status


def test_a_started_command_has_a_terminal(sandbox):
    job = sandbox.start("stty -echo; echo ready; read; stty size", tty=True)
    with job.attach() as output:
        assert next(output).data.startswith(b"ready")
        job.resize(30, 100)
        job.write("\n")
        assert output.result().stdout.text == "ready\r\n30 100\r\n"
    with pytest.raises(errors.RunCommandNotFoundError):
        sandbox.start(["absent"])


def test_leaving_a_stream_cancels_its_command(client, sandbox):
    with sandbox.stream("echo begun; sleep 900") as stream:
        job = Job(client, next(stream).job_id)
    assert job.wait().status == "cancelled"
    with pytest.raises(ValueError, match="closed before its result"):
        stream.result()


def test_ctrl_c_cancels_the_command_while_the_program_lives_on(client, sandbox):
    program = f"""
import signal, sys, agent_runner
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    agent_runner.Sandbox(agent_runner.Client({client.socket!r}), {sandbox.id!r}).run("sleep 900", timeout=0)
except KeyboardInterrupt:
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as child:
        (row,) = eventually(lambda: [r for r in client.job.iter_jobs(status="running") if r.sandbox_id == sandbox.id])
        child.send_signal(signal.SIGINT)
        eventually(lambda: client.job.get(row.job_id).status == "cancelled")
        assert child.poll() is None
    assert child.returncode == 0


@pytest.mark.parametrize(
    "source", [bytes, io.BytesIO, lambda data: [data[:5], b"", data[5:]]], ids=["bytes", "file", "pieces"]
)
def test_a_file_of_any_length_goes_in_and_out(sandbox, source):
    assert sandbox.upload("a/b", source(LONG)).bytes == len(LONG)
    assert sandbox.run(["sha256sum", "a/b"]).stdout.text.startswith(hashlib.sha256(LONG).hexdigest())
    assert sandbox.read_bytes("a/b") == LONG


def test_a_directory_travels_as_a_tar(sandbox):
    sandbox.write("tree/leaf", content="green", mode="0600")
    with sandbox.download("tree", tar=True) as pieces:
        archive = b"".join(pieces)
        assert pieces.result().bytes == len(archive)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert tar.getnames() == ["tree", "tree/leaf"]
    sandbox.upload("copy", archive, tar=True)
    entries = sandbox.iter_entries("copy", recursive=True, limit=1)
    assert [(entry.path, entry.mode) for entry in entries] == [("copy/tree", "0755"), ("copy/tree/leaf", "0600")]


def test_an_upload_that_fails_leaves_the_old_file(sandbox):
    def failing():
        yield b"new"
        raise ConnectionResetError("the source has failed")

    sandbox.upload("file", b"old")
    with pytest.raises(ConnectionResetError, match="the source has failed"):
        sandbox.upload("file", failing())
    with pytest.raises(TypeError, match="takes bytes, not str"):
        sandbox.upload("file", "text")
    assert sandbox.read_bytes("file") == b"old"


def test_an_endless_upload_ends_with_the_daemons_refusal(sandbox):
    with pytest.raises(errors.RequestInvalidError):
        sandbox.upload("tree", itertools.repeat(b"no archive" * 1000), tar=True)


def test_a_failed_system_call_has_its_os_error(sandbox):
    with pytest.raises(errors.NotFoundError) as caught:
        sandbox.read_bytes("absent")
    assert (type(caught.value.os_error), caught.value.os_error.filename) == (FileNotFoundError, "absent")


def test_a_watch_reports_changes_until_its_directory_goes(sandbox):
    sandbox.mkdir("watched")
    with sandbox.watch("watched") as events:
        assert next(events).kind == "watching"
        sandbox.mkdir("watched/new")
        event = next(events)
        assert (event.kind, event.path, event.directory) == ("created", "watched/new", True)
        sandbox.remove("watched", recursive=True)
        assert ("removed", "watched/new") in [(event.kind, event.path) for event in events]


def test_forks_and_checkpoints_have_the_files(sandbox):
    sandbox.upload("state", b"one")
    checkpoint = sandbox.checkpoint(name="first")
    sandbox.upload("state", b"two")
    for fork in sandbox.fork(2):
        with fork:
            assert fork.read_bytes("state") == b"two"
    assert sandbox.restore().state == "running"
    assert sandbox.read_bytes("state") == b"one"
    assert list(sandbox.iter_checkpoints()) == [checkpoint]
    assert sandbox.stop().stop_cause == "requested"


def test_an_image_is_built_run_and_exported(helped_daemon):
    client = Client(helped_daemon.socket)
    with client.image.build_stream("greeter", dockerfile="FROM system\nRUN echo hello >/greeting; echo done") as build:
        events = list(build)
        image = build.result()
    assert any(isinstance(event, Progress) for event in events)
    assert [event.data for event in events if isinstance(event, OutputChunk)] == [b"done\n"]
    with client.create_sandbox(backend=Backend(image="greeter")) as sandbox:
        assert sandbox.run("whoami; cat /greeting", user="dev").stdout.text == "dev\nhello\n"
    with client.image.export("greeter") as pieces, tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as tar:
        assert "index.json" in tar.getnames()
    assert client.image.remove(image="greeter").removed == [image.digest]
