"""The backend under a whole agent, and what the suite of langchain-tests leaves out."""

import asyncio

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from agent_runner import errors
from agent_runner.deepagents import AgentRunnerSandbox


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Return a function that calls a method of an object, or the asynchronous twin of that method."""

    def either(target, name, *arguments, **options):
        if request.param == "sync":
            return getattr(target, name)(*arguments, **options)
        return asyncio.run(getattr(target, "a" + name)(*arguments, **options))

    return either


def test_an_agent_writes_edits_and_runs_a_program(sandbox, call):
    steps = [
        ("write_file", {"file_path": "/workspace/main.py", "content": "print(6 * 9)\n"}),
        ("edit_file", {"file_path": "/workspace/main.py", "old_string": "9", "new_string": "7"}),
        ("execute", {"command": "python3 main.py"}),
    ]
    script = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in steps]
    agent = create_deep_agent(ScriptedModel(messages=iter([*script, "Done."])), backend=AgentRunnerSandbox(sandbox))
    messages = call(agent, "invoke", {"messages": "Multiply."})["messages"]
    assert messages[-2].text.startswith("42\n")
    assert sandbox.read_bytes("main.py") == b"print(6 * 7)\n"


def test_the_model_learns_why_a_command_has_failed(sandbox, call):
    backend = AgentRunnerSandbox(sandbox)
    failed = call(backend, "execute", "echo out; echo err >&2; exit 3")
    assert (failed.exit_code, sorted(failed.output.split())) == (3, ["err", "out"])
    late = call(backend, "execute", "sleep 900", timeout=1)
    assert late.exit_code == 124
    assert "timeout" in late.output
    long = call(backend, "execute", "#" * 200_000)
    assert long.exit_code == 126
    assert "command.shell" in long.output


def test_output_past_the_limit_keeps_its_end(sandbox, call):
    response = call(AgentRunnerSandbox(sandbox, max_output_bytes=9), "execute", "seq 1000")
    assert (response.output, response.truncated) == ("999\n1000\n", True)
    with pytest.raises(ValueError, match="max_output_bytes"):
        AgentRunnerSandbox(sandbox, max_output_bytes=0)


def test_one_files_failure_spares_the_others(sandbox, call):
    backend = AgentRunnerSandbox(sandbox)
    paths = ["/usr/denied", "/tmp", "relative", "/tmp/fine", "/tmp/fine/beneath"]
    uploads = call(backend, "upload_files", [(path, b"content") for path in paths])
    assert [r.error for r in uploads] == ["permission_denied", "is_directory", "invalid_path", None, "invalid_path"]
    downloads = call(backend, "download_files", paths)
    assert [r.error or r.content for r in downloads] == [
        "file_not_found",
        "is_directory",
        "invalid_path",
        b"content",
        "invalid_path",
    ]


def test_a_deleted_sandbox_is_no_missing_file(sandbox, call):
    sandbox.delete()
    with pytest.raises(errors.NotFoundError):
        call(AgentRunnerSandbox(sandbox), "download_files", ["/tmp/file"])
