"""Inspect's own checks of a provider: in the default jail, and on an image as a plain user and as root."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from agent_runner.inspect_ai import AgentRunnerConfig, AgentRunnerSandboxEnvironment

CONFIGS = {
    "jail": None,
    "user": AgentRunnerConfig(image="system", user="dev"),
    "root": AgentRunnerConfig(image="system"),
}
ONE_USER = "a jail without an image has one user"
ROOT = "root passes over a file's mode, as it does in Docker"
CANNOT_PASS = {
    ("jail", "test_exec_as_user"): ONE_USER,
    ("jail", "test_read_file_as_user"): ONE_USER,
    ("jail", "test_write_file_as_user"): ONE_USER,
    ("root", "test_read_file_not_allowed"): ROOT,
    ("root", "test_write_text_file_without_permissions"): ROOT,
    ("root", "test_write_binary_file_without_permissions"): ROOT,
}


@pytest.fixture(params=CONFIGS)
def config(request, monkeypatch):
    if reason := CANNOT_PASS.get((request.param, request.node.originalname)):
        request.applymarker(pytest.mark.xfail(reason=reason))
    daemon = request.getfixturevalue("daemon" if request.param == "jail" else "helped_daemon")
    monkeypatch.setenv("AGENT_RUNNER_SOCKET", daemon.socket)
    return CONFIGS[request.param]


@pytest.fixture
async def sandbox_env(config):
    environments = await AgentRunnerSandboxEnvironment.sample_init("self_check", config, {})
    yield environments["default"]
    await AgentRunnerSandboxEnvironment.sample_cleanup("self_check", config, environments, interrupted=False)
