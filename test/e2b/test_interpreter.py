import base64

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox


@pytest.fixture(scope="module")
def interpreter(plain_daemon):
    with pytest.MonkeyPatch.context() as patch:
        plain_daemon.take_clients(patch)
        sandbox = Sandbox.create()
    with sandbox:
        yield sandbox


def test_state_lasts_and_shares_the_sandboxes_files(interpreter):
    interpreter.files.write("number", "20")
    first = interpreter.run_code(
        "import sys; n = int(open('number').read()); print('out'); print('err', file=sys.stderr)"
    )
    assert (first.logs.stdout, first.logs.stderr, first.results) == (["out\n"], ["err\n"], [])
    second = interpreter.run_code("n + 1")
    assert (second.text, second.execution_count) == ("21", first.execution_count + 1)


def test_an_error_has_its_traceback(interpreter):
    error = interpreter.run_code("def divide(n):\n    return n / 0\ndivide(1)").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return n / 0" in error.traceback


def test_plots_and_tables_are_rich(interpreter):
    code = "import matplotlib.pyplot as plt, pandas\nplt.plot([1, 2]); plt.show()\npandas.DataFrame({'n': [1, 2]})"
    plot, table = interpreter.run_code(code).results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert (table.data, table.is_main_result) == ({"n": [1, 2]}, True)
    assert "<table" in table.html


def test_variables_hold_for_one_call(interpreter):
    code = "import os; os.environ.get('ONCE', 'unset')"
    assert [interpreter.run_code(code, envs=envs).text for envs in ({"ONCE": "set"}, None)] == ["set", "unset"]


def test_a_timeout_interrupts_the_code_and_keeps_the_state(interpreter):
    interpreter.run_code("kept = 'yes'")
    with pytest.raises(TimeoutException):
        interpreter.run_code("while True: pass", timeout=1)
    assert interpreter.run_code("kept").text == "yes"


def test_contexts_are_apart_and_outlive_their_kernels(interpreter):
    context = interpreter.create_code_context(cwd="/tmp")
    assert interpreter.run_code("import os; own = os.getcwd(); own", context=context).text == "/tmp"
    assert interpreter.run_code("own").error.name == "NameError"
    assert interpreter.run_code("os._exit(1)", context=context).error.name == "KernelDied"
    assert interpreter.run_code("own = 1; own", context=context).text == "1"
    interpreter.restart_code_context(context)
    assert interpreter.run_code("own", context=context).error.name == "NameError"
    interpreter.remove_code_context(context)
    assert context.id not in [each.id for each in interpreter.list_code_contexts()]


def test_bash_takes_its_code_as_a_script_would(plain):
    with Sandbox.create() as sandbox:
        sandbox.commands.run("python3 -m bash_kernel.install --user")
        sandbox.run_code(
            'kept="a!b"\nif true; then\n\t\tcat >file <<END\n\t$kept $ONCE\nEND\nfi', "bash", envs={"ONCE": "\t!"}
        )
        assert sandbox.files.read("file") == "\ta!b \t!\n"
        assert sandbox.run_code("echo 'unclosed", "bash").error
        assert sandbox.run_code("echo $kept$ONCE", "bash").logs.stdout == ["a!b\n"]


def test_a_language_with_no_kernel_is_refused(interpreter):
    with pytest.raises(SandboxException, match="'java' is not supported"):
        interpreter.run_code("1", language="java")


def test_a_template_with_no_python_says_so(helped):
    with Sandbox.create("debian:12") as sandbox, pytest.raises(SandboxException, match="needs python3 with ipykernel"):
        sandbox.run_code("1")
