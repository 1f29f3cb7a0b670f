"""The examples of docs/e2b.md. Each of those in Python prints one line, which its last comment shows."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import models
from servers import REPOSITORY

PAGE = (REPOSITORY / "docs/e2b.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

# An example is known by something that only it has.
CASES = [
    pytest.param("hello.sh", "plain", None, marks=pytest.mark.both),
    pytest.param("Template.build", "helped", None, marks=pytest.mark.both),
    pytest.param("run_code", "plain", None),
    pytest.param("inspect_ai", "helped", models.for_inspect),
    pytest.param("deepagents", "plain", models.for_deepagents),
    pytest.param("smolagents", "plain", models.for_smolagents),
    pytest.param("SandboxAgent", "plain", models.for_agents, marks=pytest.mark.old),
]


@pytest.fixture(autouse=True)
def scratch_home(tmp_path, monkeypatch):
    """Keep the frameworks' logs and caches out of the repository and the user's home."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_each_example_has_a_case():
    assert len(EXAMPLES) == len(CASES)


@pytest.mark.parametrize(("mark", "daemon", "make_model"), CASES)
def test_an_example_prints_what_it_says(mark, daemon, make_model, request, capsys):
    request.getfixturevalue(daemon)
    (code,) = (example for example in EXAMPLES if mark in example)
    exec(code, {"model": make_model and make_model()})
    assert capsys.readouterr().out.strip() == code.rpartition("  # ")[2].strip()


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_harbor_rewards_only_work(helped, agent, reward):
    program, *args = shlex.split(re.search("^harbor run .*", PAGE, re.MULTILINE)[0].replace("oracle", agent))
    os.symlink(REPOSITORY / "test", "test")
    subprocess.run([Path(sys.executable).with_name(program), *args], check=True)
    trials = [json.loads(path.read_text()) for path in Path("jobs").glob("*/*/result.json")]
    assert {trial["task_name"]: (trial["exception_info"], trial["verifier_result"]["rewards"]) for trial in trials} == {
        name: (None, {"reward": reward}) for name in ("count-words", "mend-a-script", "serve-a-page")
    }
