"""One-shot jobs, and the methods that have no handle."""

import pickle
from datetime import UTC, datetime, timedelta

import pytest

from agent_runner import Job, errors
from agent_runner.types import BinaryFile, Command, Limits, Policy, RunJobRequest, Secret, Timing, WorkspaceSpec

ANYTHING = Policy(screen=False)


def test_a_shell_string_needs_no_policy_and_a_path_may_be_a_path(client, tmp_path):
    (tmp_path / "file").write_text("text")
    assert client.run("cat file | wc -c", workspace=WorkspaceSpec(path=tmp_path)).check().stdout.text == "4\n"
    with pytest.raises(errors.PolicyShellDeniedError):
        client.run("true", policy=Policy(allow_shell=False)).check()


def test_a_result_is_typed(client):
    trace = {"base64": "text", "nothing": None}
    result = client.run("echo out; echo err >&2; touch made", policy=ANYTHING, trace=trace).check()
    assert (result.status, result.returncode, result.stdout.text, result.stderr.text) == (
        "completed",
        0,
        "out\n",
        "err\n",
    )
    assert [(change.kind, change.path) for change in result.changes] == [("added", "made")]
    assert result.created_at.utcoffset() == timedelta(0)
    assert (result.trace, result.error, result.withheld) == (trace, None, [])


def test_inline_files_are_text_or_bytes(client):
    files = {
        "text": "é",
        "raw": b"\xff\0",
        "tool": BinaryFile(data=b"#!/bin/sh\nod -An -tx1 text raw", executable=True),
    }
    workspace = WorkspaceSpec(files=files)
    assert client.run("./tool", workspace=workspace, policy=ANYTHING).stdout.text == " c3 a9 ff 00\n"
    echoed = client.job.validate(RunJobRequest(command=Command(argv=["ls"]), workspace=workspace))
    assert echoed.request.workspace.files == {**files, "raw": BinaryFile(data=b"\xff\0", executable=False)}


@pytest.mark.parametrize(
    ("command", "options", "status", "raised"),
    [
        (["sudo", "ls"], {}, "policy_denied", errors.PolicyCommandDeniedError),
        ("sleep 900", {"policy": ANYTHING, "limits": Limits(timeout_ms=1)}, "timed_out", errors.RunTimedOutError),
        (["absent"], {"policy": ANYTHING}, "setup_failed", errors.RunCommandNotFoundError),
        ("exit 3", {"policy": ANYTHING}, "completed", errors.CommandFailedError),
    ],
)
def test_a_failed_job_is_a_result_until_it_is_checked(client, command, options, status, raised):
    result = client.run(command, **options)
    assert result.status == status
    with pytest.raises(raised) as caught:
        result.check()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.result) == (raised, str(caught.value), result)


@pytest.mark.parametrize(("name", "returncode"), [("TERM", 143), ("40", 168)])
def test_a_signal_gives_a_returncode_as_in_a_shell(client, name, returncode):
    assert client.run(f"kill -{name} $$", policy=ANYTHING).returncode == returncode


def test_a_refused_call_raises_with_its_details(client):
    with pytest.raises(errors.RequestInvalidError) as caught:
        client.run(["ls"], limits=Limits(memory_mb=-1))
    assert (caught.value.code, caught.value.details["field"]) == ("request.invalid", "limits.memory_mb")
    assert isinstance(caught.value, errors.RequestError)
    with pytest.raises(errors.NotFoundError) as caught:
        Job(client, "absent").get()
    assert str(caught.value) == f"{caught.value.message}\nhint: {caught.value.hint}"


def test_a_call_past_the_bound_gets_the_daemons_reason(client):
    with pytest.raises(errors.RequestTooLargeError):
        client.run(Command(argv=["cat"], stdin="x" * (40 << 20)))


def test_a_stream_has_all_output_past_the_cap(client):
    with client.stream("head -c 3M /dev/zero", policy=ANYTHING, limits=Limits(max_stdout_bytes=100)) as stream:
        assert sum(len(chunk.data) for chunk in stream) == 3 << 20
        assert stream.result().stdout.truncated


def test_a_submitted_job_takes_input_and_signals(client):
    script = "trap 'echo caught; exit 7' USR1; read line; echo got $line; while :; do sleep 0.05; done"
    with client.submit(Command(shell=script, interactive=True), policy=ANYTHING) as job, job.attach() as output:
        job.write("this\n")
        assert next(output).data == b"got this\n"
        assert job.exec(Command(argv=["echo", "beside"])).stdout.text == "beside\n"
        job.signal("USR1")
        assert b"".join(chunk.data for chunk in output if chunk.stream == "stdout") == b"caught\n"
        assert output.result().exit_code == 7


def test_a_job_is_cancelled_at_the_end_of_its_block(client):
    with client.submit("sleep 900", policy=ANYTHING) as job:
        assert job.get().status in ("queued", "running")
    assert job.get().status == "cancelled"


def test_what_a_job_leaves(client):
    job = client.submit("seq 300000 >numbers", policy=Policy(screen=False, artifact_globs=["numbers"]))
    job.wait().check()
    assert job.artifact("numbers") == "".join(f"{n}\n" for n in range(1, 300001)).encode()
    assert [artifact.path for artifact in job.artifacts().artifacts] == ["numbers"]
    assert "+300000\n" in job.diff().patch
    (change,) = job.changes().files
    assert (change.before, job.read_change(change.after.sha256, length=4).data) == (None, b"1\n2\n")
    assert job.replay().replay.matches
    assert job.delete() is None


def test_an_iterator_turns_the_pages(client):
    ids = [client.run(["ls"]).job_id for _ in range(5)]
    assert [row.job_id for row in client.job.iter_jobs(limit=2)][:5] == ids[::-1]
    assert [entry.outcome for entry in client.audit.iter_entries(job_id=ids[0], limit=1)] == ["ended", "allow"]


def test_a_secret_stays_out_of_reprs_and_exceptions(client):
    secret = Secret(env="TOKEN", value="confidential\udc80")
    with pytest.raises(ValueError, match="not valid Unicode") as caught:
        client.run(["ls"], secrets=[secret])
    assert "confidential" not in repr(secret) + repr(caught.value)
    key = client.key.create(name="tests")
    assert key.key not in repr(key)
    assert client.key.revoke(key.id).revoked_at >= key.created_at


def test_a_schedule_takes_and_gives_times(client):
    workspace = client.create_workspace()
    at = datetime.now(UTC) + timedelta(days=1)
    schedule = client.schedule.add(Timing(at=at), workspace.id, command="ls")
    assert schedule.schedule.at == at
    assert client.schedule.run(schedule.id).status == "succeeded"
    assert [run.status for run in client.schedule.iter_runs(schedule.id)] == ["succeeded"]
    client.schedule.remove(schedule.id)
    with pytest.raises(ValueError, match="at needs a time zone"):
        client.schedule.add(Timing(at=datetime.now()), workspace.id, command="ls")


def test_the_system_describes_itself(client):
    assert "local_process" in [backend.kind for backend in client.system.info().backends if backend.available]
    assert client.system.gc(dry_run=True).deleted_runs == 0
