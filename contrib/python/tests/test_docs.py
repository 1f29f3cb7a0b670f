import re

from servers import REPOSITORY

PAGE = (REPOSITORY / "docs/python.md").read_text()


def test_the_examples_print_what_they_say(daemon, monkeypatch, capsys):
    monkeypatch.setenv("AGENT_RUNNER_SOCKET", daemon.socket)
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)
    assert len(examples) == PAGE.count("```python") > 0
    names = {}  # Each example goes on from the last.
    for code, prints in examples:
        exec(code, names)
        assert capsys.readouterr().out == prints
