"""What the asynchronous client does not share with the one that is generated from it."""

import asyncio
import io

import pytest

from agent_runner import AsyncJob, errors
from agent_runner.types import Command


async def test_calls_run_side_by_side(async_sandbox):
    # Each command ends only once all have begun.
    script = "touch $$; until [ $(ls | wc -l) = 10 ]; do sleep 0.05; done; echo "
    results = await asyncio.gather(*(async_sandbox.run(f"{script}{n}") for n in range(10)))
    assert [result.stdout.text for result in results] == [f"{n}\n" for n in range(10)]


@pytest.mark.parametrize("script", ["sleep 900", "yes"])
async def test_cancelling_a_task_cancels_its_job(async_client, async_sandbox, script):
    async def run():
        async with async_sandbox.exec_stream(Command(shell=script), timeout_ms=0) as stream:
            started.set_result(await anext(stream))
            await stream.result()

    started = asyncio.Future()
    task = asyncio.create_task(run())
    job = AsyncJob(async_client, (await started).job_id)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await job.wait()).status == "cancelled"


async def test_cancelling_stops_the_writing_of_long_input(async_client, async_sandbox):
    before = asyncio.all_tasks()
    async with async_sandbox.stream("echo begun; sleep 900", stdin=bytes(8 << 20)) as stream:
        job = AsyncJob(async_client, (await anext(stream)).job_id)
        (writer,) = asyncio.all_tasks() - before
    assert (await job.wait()).status == "cancelled"
    assert writer.cancelled()


async def in_pieces(data):
    yield data[:3]
    yield data[3:]


@pytest.mark.parametrize("source", [bytes, io.BytesIO, lambda data: [data], in_pieces])
async def test_an_upload_takes_each_kind_of_source(async_sandbox, source):
    content = bytes(range(256)) * 4000
    await async_sandbox.upload("file", source(content))
    assert await async_sandbox.read_bytes("file") == content


async def test_an_endless_upload_ends_with_the_daemons_refusal(async_sandbox):
    async def endless():
        while True:
            yield b"no archive" * 1000

    with pytest.raises(errors.RequestInvalidError):
        await async_sandbox.upload("tree", endless(), tar=True)


async def test_a_job_takes_input_and_pages_turn(async_sandbox):
    async with await async_sandbox.start("xargs touch", interactive=True) as job:
        await job.write("a b c", eof=True)
        (await job.wait()).check()
    assert [entry.path async for entry in async_sandbox.iter_entries(limit=2)] == ["a", "b", "c"]
