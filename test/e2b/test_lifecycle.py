import asyncio

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
)

from servers import eventually


def listed(**query):
    pages, ids = Sandbox.list(SandboxQuery(**query), limit=2), []
    while pages.has_next:
        ids += [info.sandbox_id for info in pages.next_items()]
    return ids


@pytest.mark.both
def test_a_sandbox_lives_until_it_is_killed(plain):
    sandbox = Sandbox.create(metadata={"for": "a&b=c é"}, envs={"NAME": "it's $HOME"})
    assert Sandbox.connect(sandbox.sandbox_id).commands.run('echo "$NAME"').stdout == "it's $HOME\n"
    info = sandbox.get_info()
    assert (info.state, info.metadata) == (SandboxState.RUNNING, {"for": "a&b=c é"})
    assert sandbox.is_running()
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


@pytest.mark.both
def test_lists_have_filters_and_pages(plain):
    made = [Sandbox.create(metadata={"odd": f"{n % 2} & so on"}) for n in range(5)]
    ids = [sandbox.sandbox_id for sandbox in made]
    made[0].pause()
    assert listed() == ids[::-1]
    assert listed(metadata={"odd": "1 & so on"}) == [ids[3], ids[1]]
    assert listed(state=[SandboxState.PAUSED]) == ids[:1]


@pytest.mark.both
def test_a_timeout_kills_or_pauses(plain):
    killed = Sandbox.create()
    paused = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    paused.files.write("kept", "yes")
    for sandbox in killed, paused:
        sandbox.set_timeout(0)
    eventually(lambda: listed() == listed(state=[SandboxState.PAUSED]) == [paused.sandbox_id])
    assert paused.files.read("kept") == "yes"
    assert paused.get_info().state == SandboxState.RUNNING


@pytest.mark.both
def test_a_pause_keeps_the_processes(sandbox):
    pid = sandbox.commands.run("cat", background=True, stdin=True).pid
    sandbox.pause()
    assert not sandbox.is_running()
    with pytest.raises(SandboxException):
        sandbox.commands.run("true")
    assert [p.pid for p in sandbox.connect().commands.list()] == [pid]


@pytest.mark.both
def test_a_snapshot_is_a_template(sandbox):
    sandbox.files.write("state", "before")
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.files.write("state", "after")
    assert [s.snapshot_id for s in sandbox.list_snapshots().next_items()] == [snapshot]
    with Sandbox.create(snapshot) as copy:
        assert Sandbox.delete_snapshot(snapshot)
        assert copy.files.read("state") == "before"
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create(snapshot)


def test_forks_go_their_own_ways(sandbox):
    sandbox.files.write("trail", "parent")
    family = [*sandbox.fork(count=2), sandbox]
    trails = [each.commands.run(f"echo ' {n}' >>trail; cat trail").stdout for n, each in enumerate(family)]
    assert trails == ["parent 0\n", "parent 1\n", "parent 2\n"]


@pytest.mark.both
def test_metrics_show_what_is_used(sandbox):
    (before,) = sandbox.get_metrics()
    sandbox.commands.run("head -c 20M /dev/urandom >big")
    hog = sandbox.commands.run(
        "python3 -uc 'held = b\"x\" * 80_000_000; print(); input()'", background=True, stdin=True
    )
    next(iter(hog))
    (after,) = sandbox.get_metrics()
    assert after.mem_used - before.mem_used > 60_000_000
    assert after.disk_used - before.disk_used >= 20 << 20
    assert after.mem_total == sandbox.get_info().memory_mb << 20


@pytest.mark.both
def test_a_key_has_only_its_own(plain, sandbox):
    other = plain.new_key()
    assert Sandbox.list(api_key=other).next_items() == []
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id, api_key=other)
    assert not Sandbox.kill(sandbox.sandbox_id, api_key=other)
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key=other[:16] + "0" * (len(other) - 16))
    assert sandbox.is_running()


@pytest.mark.both
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"volume_mounts": {"/data": "volume"}}, "volumeMounts"),
        ({"network": {"mask_request_host": "example.test"}}, "maskRequestHost"),
        ({"network": {"deny_out": ["192.0.2.1"]}}, "denyOut"),
        ({"network": {"allow_out": ["192.0.2.0/24"]}}, "allowOut"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(plain, options, name):
    with pytest.raises(SandboxException, match=f"{name}.* is not supported"):
        Sandbox.create(**options)
    assert listed() == []


def test_a_hundred_sandboxes_work_at_once(plain):
    """The SDK would hide a 429 by trying again, so this turns that off."""

    async def work(n, all_exist):
        async with await AsyncSandbox.create(retries=0) as sandbox:
            waiting = await sandbox.commands.run("read name; cat $name", background=True, stdin=True, timeout=0)
            await sandbox.files.write("n", str(n))
            await all_exist.wait()
            await sandbox.get_info()
            await waiting.send_stdin("n\n")
            return (await waiting.wait()).stdout

    async def main():
        all_exist = asyncio.Barrier(100)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work(n, all_exist)) for n in range(100)]
        return [task.result() for task in tasks]

    assert asyncio.run(main()) == [str(n) for n in range(100)]
