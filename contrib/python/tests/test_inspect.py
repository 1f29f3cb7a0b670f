"""The provider in whole evals, and what Inspect's own checks leave out."""

import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import (
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    override_sandbox_output_limit,
)

from agent_runner import Client
from agent_runner.inspect_ai import AgentRunnerConfig
from agent_runner.inspect_ai import AgentRunnerSandboxEnvironment as Provider

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

def model(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "echo $(cat given made) $FROM_CONFIG"})
    output.usage = ModelUsage()
    return output

@task
def reading():
    samples = [
        Sample("Read.", target=f"{n} by setup from config", files={"given": f"{n} "}, setup="echo by setup >made")
        for n in ("one", "two")
    ]
    mock = get_model("mockllm/model", custom_outputs=model)
    return Task(samples, solver=[use_tools(bash()), generate()], scorer=includes(), sandbox="agent-runner", model=mock)
"""


@pytest.fixture(autouse=True)
def surroundings(daemon, monkeypatch, tmp_path):
    monkeypatch.setenv("AGENT_RUNNER_SOCKET", daemon.socket)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
async def environment():
    yield (await Provider.sample_init("task", None, {}))["default"]
    await Provider.task_cleanup("task", None, cleanup=True)


def inspects_sandboxes():
    return [info.id for info in Client().sandbox.iter_sandboxes(metadata={"created_by": "inspect"})]


def inspect(*arguments):
    program = Path(sys.executable).with_name("inspect")
    return subprocess.run([program, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def eval_tool(config, tool, **arguments):
    """Return the log of an eval whose model calls one tool."""
    outputs = [
        ModelOutput.for_tool_call("mockllm", tool, arguments),
        ModelOutput.from_content("mockllm", ""),
    ]
    for output in outputs:
        output.usage = ModelUsage()  # Without it, the mock would download a tokenizer.
    task = Task(
        [Sample("Go.")],
        solver=[use_tools(bash(), text_editor()), generate()],
        sandbox=SandboxEnvironmentSpec("agent-runner", config),
    )
    (log,) = eval(task, model=get_model("mockllm/model", custom_outputs=outputs), display="none")
    assert log.status == "success", log.error
    return read_eval_log(log.location)


def test_the_command_line_runs_an_eval_and_cleans_up_later(sandbox):
    Path("task.py").write_text(TASK)
    Path("agent-runner.toml").write_text('env = {FROM_CONFIG = "from config"}')
    printed = inspect("eval", "task.py", "--display", "plain", "--log-dir", "logs", "--no-sandbox-cleanup")
    (log,) = map(read_eval_log, Path("logs").glob("*.eval"))
    assert log.results.scores[0].metrics["accuracy"].value == 1
    kept = inspects_sandboxes()
    assert len(kept) == 2
    assert all(f"inspect sandbox cleanup agent-runner {id}" in printed for id in kept)

    inspect("sandbox", "cleanup", "agent-runner")
    assert inspects_sandboxes() == []
    assert sandbox.info().state == "running"


def test_a_config_object_holds_and_comes_back_from_the_log():
    config = AgentRunnerConfig(env={"A": "a"}, cwd="/tmp", limits={"max_open_files": 99})
    log = eval_tool(config, "bash", command="echo $A $PWD $(ulimit -n)")
    assert log.samples[0].messages[2].text == "a /tmp 99\n"
    assert log.eval.sandbox.config == config
    assert inspects_sandboxes() == []


def test_a_dockerfile_is_built(helped_daemon, monkeypatch):
    monkeypatch.setenv("AGENT_RUNNER_SOCKET", helped_daemon.socket)
    Path("copied").write_text("copied\n")
    Path("Dockerfile").write_text("FROM system\nCOPY copied /\nRUN whoami >/builder\nUSER dev\n")
    log = eval_tool("Dockerfile", "bash", command="cat /copied /builder; whoami")
    assert log.samples[0].messages[2].text == "copied\nroot\ndev\n"


def test_the_tools_that_inspect_installs_as_root_work(helped_daemon, monkeypatch):
    monkeypatch.setenv("AGENT_RUNNER_SOCKET", helped_daemon.socket)
    log = eval_tool(AgentRunnerConfig(image="system", user="dev"), "text_editor", command="view", path="/etc/group")
    assert "dev:x:1000:" in log.samples[0].messages[2].text


async def test_cleanup_by_id_takes_only_inspects_own(environment, sandbox):
    other = (await Provider.sample_init("task", None, {}))["default"]
    await Provider.cli_cleanup(other.sandbox.id)
    assert inspects_sandboxes() == [environment.sandbox.id]
    with pytest.raises(SystemExit, match="has no sandbox"):
        await Provider.cli_cleanup(sandbox.id)


def test_a_string_is_an_image_or_a_file():
    assert AgentRunnerConfig.of("python:3.13") == AgentRunnerConfig(image="python:3.13")
    Path("task").mkdir()
    Path("task/own.toml").write_text('dockerfile = "ci/Dockerfile"\nallowed_hosts = ["example.org"]')
    config = AgentRunnerConfig.of("task/own.toml")
    assert config.dockerfile == str(Path.cwd() / "task/ci/Dockerfile")
    assert config.sandbox_options(None)["policy"].allowed_hosts == ["example.org"]
    with pytest.raises(ValueError, match="takes an image, a Dockerfile"):
        AgentRunnerConfig.of("compose.yaml")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('imgae = "a"', "imgae"),
        ("limits = {memory = 1}", "limits.memory"),
        ('network = "on"', "network"),
        ('image = "a"\ndockerfile = "b"', "either image or dockerfile"),
    ],
)
def test_a_wrong_setting_is_named(text, named):
    Path("wrong.toml").write_text(text)
    with pytest.raises(ValueError, match=named):
        AgentRunnerConfig.of("wrong.toml")


async def test_output_past_the_limit_keeps_its_end(environment):
    whole = "".join(f"{n}\n" for n in range(1, 700001))
    assert (await environment.exec(["seq", "700000"])).stdout == whole
    with override_sandbox_output_limit(1000, "exec"):
        assert (await environment.exec(["seq", "700000"])).stdout == whole[-1000:]


async def test_a_timeout_has_the_output_so_far(environment):
    with pytest.raises(SandboxTimeoutError) as caught:
        await environment.exec(["sh", "-c", "echo begun; sleep 900"], timeout=2)
    assert (caught.value.reason, caught.value.truncated_output) == ("command", "begun\n")


async def test_the_configs_timeout_is_the_default():
    config = AgentRunnerConfig(limits={"timeout_ms": 1})
    environments = await Provider.sample_init("task", config, {})
    with pytest.raises(SandboxTimeoutError):
        await environments["default"].exec(["sleep", "900"])
    await Provider.sample_cleanup("task", config, environments, interrupted=False)


@pytest.mark.parametrize(
    ("command", "cwd", "returncode", "named"),
    [
        (["absent"], None, 127, "absent"),
        (["ls"], "nowhere", 126, "nowhere"),
        (["ls", "x" * 200_000], None, 126, "argv"),
        (["ls", "\0"], None, 126, "NUL"),
    ],
    ids=["program", "cwd", "long argument", "NUL"],
)
async def test_a_command_that_cannot_start_fails_as_in_a_shell(environment, command, cwd, returncode, named):
    result = await environment.exec(command, cwd=cwd)
    assert (result.success, result.returncode) == (False, returncode)
    assert named in result.stderr


async def test_a_relative_cwd_may_lead_upwards(environment):
    assert (await environment.exec(["pwd"], cwd="../tmp")).stdout == "/tmp\n"


async def test_a_jail_refuses_another_user(environment):
    for call in (environment.exec(["id"], user="root"), environment.read_file("/etc/passwd", user="root")):
        with pytest.raises(SandboxUserUnsupportedError):
            await call


async def test_a_deleted_sandbox_is_unavailable_and_no_missing_file(environment):
    await environment.sandbox.delete()
    for call in (environment.exec(["true"]), environment.read_file("file"), environment.write_file("file", "")):
        with pytest.raises(SandboxUnavailableError):
            await call
