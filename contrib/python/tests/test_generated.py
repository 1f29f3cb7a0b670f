"""The generated files say what the built daemon does."""

import typing

from agent_runner import AsyncClient, errors, types
from generate import PACKAGE, generate


def test_the_generated_files_are_up_to_date(client):
    files = generate(client.rpc.discover())
    stale = [str(path.relative_to(PACKAGE)) for path, text in files.items() if path.read_text() != text]
    assert stale == [], "run `make generate-python`"
    marked = {path for path in PACKAGE.rglob("*.py") if path.read_text().startswith("# Code generated")}
    assert marked == set(files)


def test_both_clients_have_each_method(client):
    names = [method["name"].split(".") for method in client.rpc.discover()["methods"]]
    assert ["sandbox", "exec"] in names
    for either in (client, AsyncClient()):
        assert [(group, verb) for group, verb in names if not hasattr(getattr(either, group), verb)] == []


def test_each_code_has_a_class_of_its_own():
    codes = typing.get_args(types.Code)
    classes = {type(errors.RunnerError.of(code, "")) for code in codes}
    assert len(classes) == len(codes)
    assert classes.isdisjoint({errors.RunnerError, errors.PolicyError, errors.RequestError, errors.RunError})
