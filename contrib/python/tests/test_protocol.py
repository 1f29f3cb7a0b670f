"""Finding the daemon, and answers that today's daemon does not give."""

import contextlib
import json
import socket
import threading

import pytest
import servers

from agent_runner import AsyncClient, Client, errors


@contextlib.contextmanager
def answering(*answers):
    """Yield a client whose calls get these answers in turn. An answer is raw bytes, or a list of messages."""

    def serve():
        for answer in answers:
            with listener.accept()[0] as connection, connection.makefile("rb") as calls:
                calls.readline()
                if not isinstance(answer, bytes):
                    answer = "".join(json.dumps(message) + "\n" for message in answer).encode()
                connection.sendall(answer)

    with servers.directory() as home, socket.create_server(str(home / "sock"), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield Client(home / "sock")


def failure(code, **details):
    return {"error": {"data": {"code": code, "message": "it has failed", "details": details, "novelty": 1}}}


def test_the_socket_is_found_as_the_command_line_finds_it(monkeypatch):
    monkeypatch.setenv("AGENT_RUNNER_SOCKET", "/from/variable")
    assert (Client("/named").socket, Client().socket) == ("/named", "/from/variable")
    monkeypatch.setenv("AGENT_RUNNER_SOCKET", "")
    assert Client().socket == "/run/agent-runner/agent-runner.sock"


async def test_a_missing_daemon_is_named(tmp_path):
    expected = f"cannot reach the daemon at {tmp_path}/sock: .*\nhint: start"
    with pytest.raises(errors.UnreachableError, match=expected):
        Client(tmp_path / "sock").system.info()
    with pytest.raises(errors.UnreachableError, match=expected):
        await AsyncClient(tmp_path / "sock").system.info()


def test_a_newer_daemon_may_add_fields_values_and_notifications():
    event = {"method": "sandbox.event", "params": {"kind": "novel", "path": "a", "novelty": 1}}
    with answering([{"method": "sandbox.novel", "params": {}}, event, {"result": {"novelty": {}}}]) as client:
        stream = client.sandbox.watch("dev")
        assert [(event.kind, event.path) for event in stream] == [("novel", "a")]
        assert stream.result().notice is None


@pytest.mark.parametrize(("code", "kind"), [("policy.novel", errors.PolicyError), ("novel", errors.RunnerError)])
def test_a_newer_code_gets_its_familys_class(code, kind):
    with answering([failure(code)]) as client, pytest.raises(errors.RunnerError) as caught:
        client.system.metrics()
    assert (type(caught.value), caught.value.code) == (kind, code)


def test_a_call_is_repeated_only_if_the_daemon_asks_for_that():
    again, never = [failure("backend.unavailable", retry="true")], [failure("backend.unavailable")]
    with answering(again, again, [{"result": {"text": "third"}}], never) as client:
        assert client.system.metrics().text == "third"
        with pytest.raises(errors.BackendUnavailableError):
            client.system.metrics()


@pytest.mark.parametrize("answer", [b"HTTP/1.1 400\n", b"[]\n", b'{"result":{}}\n', b'{"result":{"text":1}}\n'])
def test_an_answer_of_another_shape_is_an_error(answer):
    with answering(answer) as client, pytest.raises(errors.ProtocolError):
        client.system.metrics()


def test_a_download_that_breaks_off_is_an_error():
    with answering(b'{"method":"sandbox.data","params":{"bytes":9}}\npart') as client:
        stream = client.sandbox.download("dev", "file")
        assert next(stream) == b"part"
        for read_on in (stream.__next__, stream.result):
            with pytest.raises(errors.DisconnectedError):
                read_on()
