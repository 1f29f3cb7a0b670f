"""The package, installed with no index and run with nothing else but the standard library."""

import os
import shutil
import subprocess
import sys

import pytest
from servers import REPOSITORY

UV = os.environ.get("UV", "uv")
# The build backend is the one that requirements.txt pins.
OFFLINE = ["--quiet", "--no-cache", "--no-index", "--no-build-isolation", "--python", sys.executable]
PROGRAM = """
import importlib.metadata, importlib.resources, sys, agent_runner
client = agent_runner.Client(sys.argv[1])
assert importlib.resources.files(agent_runner).joinpath("py.typed").is_file()
assert importlib.metadata.version("agent-runner") == client.rpc.discover()["info"]["version"]
print([d.name for d in importlib.metadata.distributions()], client.run(["echo", "hello"]).stdout.text, end="")
"""


def run(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def wheel(directory):
    run(UV, "build", *OFFLINE, "--out-dir", directory, REPOSITORY / "contrib/python")
    (built,) = directory.glob("*-py3-none-any.whl")
    return built


def git_url(directory):
    """Commit the working tree's package to a new repository, so that changes count before they are committed here."""
    shutil.copytree(REPOSITORY / "contrib/python", directory / "contrib/python")
    shutil.copy(REPOSITORY / ".gitignore", directory)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for action in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Add the package"]):
        # None of the developer's own variables and settings may lead git to another repository.
        run(*git, *action, cwd=directory, env={"PATH": os.environ["PATH"]})
    return f"agent-runner @ git+{directory.as_uri()}#subdirectory=contrib/python"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_runs_a_job(daemon, tmp_path, source):
    target = tmp_path / "installed"
    run(UV, "pip", "install", *OFFLINE, "--target", target, source(tmp_path / "source"))
    printed = run(sys.executable, "-S", "-c", PROGRAM, daemon.socket, cwd=tmp_path, env={"PYTHONPATH": str(target)})
    assert printed == "['agent-runner'] hello\n"
