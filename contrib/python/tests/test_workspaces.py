import pytest

from agent_runner import errors


def test_a_workspace_keeps_its_files_and_goes_back_to_a_checkpoint(client):
    workspace = client.create_workspace()
    workspace.write("note", content="one\n")
    workspace.checkpoint(checkpoint="first")
    workspace.exec("echo two >>note").check()
    fork = workspace.fork()
    workspace.restore(checkpoint="first")
    assert (workspace.read_bytes("note"), fork.read_bytes("note")) == (b"one\n", b"one\ntwo\n")
    assert [(match.path, match.line) for match in fork.grep("two").matches] == [("note", 2)]
    fork.delete()
    assert {workspace.id, fork.id} & {row.id for row in client.workspace.iter_workspaces(limit=1)} == {workspace.id}


@pytest.mark.parametrize(
    "content", [b"", "€".encode() * 500_000, bytes(range(256)) * 5000], ids=["empty", "text", "raw"]
)
def test_a_file_is_read_whole(client, content):
    workspace = client.create_workspace()
    workspace.write("file", data=content)
    assert workspace.read_bytes("file") == content


def test_a_workspace_starts_from_a_directory(client, tmp_path):
    (tmp_path / "kept").write_text("old\n")
    workspace = client.create_workspace(from_=str(tmp_path))
    assert workspace.info().from_ == str(tmp_path)
    with workspace.exec_stream("echo new | tee kept") as stream:
        started, chunk = stream
        assert (started.job_id, chunk.data) == (stream.result().job_id, b"new\n")
    assert "-old\n+new\n" in workspace.diff().patch
    assert [change.path for change in workspace.changes().files] == ["kept"]
    with pytest.raises(errors.PolicyPathDeniedError):
        workspace.read("../outside")


def test_text_is_not_taken_for_bytes_nor_bytes_for_text(client):
    workspace = client.create_workspace()
    with pytest.raises(TypeError, match="must be bytes"):
        workspace.write("file", data="text")
    with pytest.raises(errors.RequestInvalidError, match="content"):
        workspace.write("file", content=b"bytes")
