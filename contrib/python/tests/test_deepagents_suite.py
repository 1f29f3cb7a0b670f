"""The suite for deepagents' sandboxes in langchain-tests."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from agent_runner import Client
from agent_runner.deepagents import AgentRunnerSandbox

# The suite expects what deepagents' own BaseSandbox no longer does, so these fail on plain subprocesses too.
ABSOLUTE = "deepagents' glob returns absolute paths"
CANNOT_PASS = {
    "test_glob": ABSOLUTE,
    "test_glob_basic_pattern": ABSOLUTE,
    "test_glob_hidden_files_explicitly": ABSOLUTE,
    "test_glob_with_character_class": ABSOLUTE,
    "test_glob_with_question_mark": ABSOLUTE,
    "test_glob_with_directories": "deepagents' glob returns only files",
    "test_write_existing_file_fails": "deepagents' write replaces a file",
}


@pytest.fixture(autouse=True)
def known_failures(request):
    if reason := CANNOT_PASS.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


class TestSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, daemon):
        with Client(daemon.socket).create_sandbox(env={"PATH": "/tmp/bin:/usr/bin:/bin"}) as sandbox:
            # The suite runs `python`, which Debian has only as python3.
            sandbox.run("mkdir /tmp/bin && ln -s /usr/bin/python3 /tmp/bin/python").check()
            yield AgentRunnerSandbox(sandbox)
