import random

import httpx
import pytest
from e2b import FilesystemEventType, FileType, NotFoundException, Sandbox

from servers import eventually

pytestmark = pytest.mark.both


@pytest.mark.parametrize("options", [{}, {"gzip": True}, {"use_octet_stream": True}])
def test_bytes_come_back_as_they_went(sandbox, options):
    content = random.Random(1).randbytes(3 << 20)
    assert sandbox.files.write("new dir/é+&.bin", content, **options).path == "/home/user/new dir/é+&.bin"
    assert sandbox.files.read("~/new dir/é+&.bin", format="bytes") == content


def test_files_are_listed_moved_and_removed(sandbox):
    files = sandbox.files
    files.write_files([{"path": "top/a", "data": "four"}, {"path": "top/deep/b", "data": ""}])
    assert files.make_dir("top/empty")
    assert not files.make_dir("top/empty")
    files.rename("top/a", "top/deep/c")
    assert [(e.path.removeprefix("/home/user/top/"), e.type) for e in files.list("top", depth=2)] == [
        ("deep", FileType.DIR),
        ("deep/b", FileType.FILE),
        ("deep/c", FileType.FILE),
        ("empty", FileType.DIR),
    ]
    assert files.get_info("top/deep/c").size == 4
    files.remove("top")
    assert not files.exists("top")
    with pytest.raises(NotFoundException):
        files.read("top/deep/c")


def test_a_watch_sees_what_a_command_does(sandbox):
    sandbox.files.make_dir("tree/deep")
    watch, events = sandbox.files.watch_dir("tree", recursive=True), []

    def has_seen(kind):
        events.extend((e.name, e.type) for e in watch.get_new_events())
        return ("deep/new", kind) in events

    sandbox.commands.run("echo >tree/deep/new")
    eventually(lambda: has_seen(FilesystemEventType.CREATE))
    sandbox.commands.run("rm tree/deep/new")
    eventually(lambda: has_seen(FilesystemEventType.REMOVE))
    watch.stop()


def test_a_signed_url_opens_one_file(sandbox):
    sandbox.files.write("other", "private")
    with Sandbox.create() as neighbour:
        assert httpx.post(sandbox.upload_url("one"), files={"file": b"signed"}).status_code == 200
        assert not neighbour.files.exists("one")
    url = sandbox.download_url("one", use_signature_expiration=600)
    assert httpx.get(url).text == "signed"
    assert httpx.get(url.replace("path=one", "path=other")).status_code == 401
    assert httpx.post(url, files={"file": b"changed"}).status_code == 401
    assert httpx.get(sandbox.download_url("one", use_signature_expiration=-10)).status_code == 401
