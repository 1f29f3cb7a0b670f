"""Following a job from one daemon to the next. A command in a live sandbox goes on while the daemon restarts."""

import base64
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress

from .._protocol import RETRY_PAUSE, Message, Notification, Reply, is_cut_off, new_job_id
from ..errors import BackendUnavailableError, DisconnectedError, Error, NotFoundError, RunnerError, UnreachableError
from . import system
from .exchange import exchange

RESTART_SECONDS = 30
"""How long a call waits for a daemon to listen again."""


def outlasts_daemon(method: str, params: Mapping[str, object]) -> bool:
    """Report whether a call waits for a job that the next daemon may take over."""
    returns_at_once = params.get("no_wait") or (params.get("background") and not params.get("stream"))
    return method in ("sandbox.exec", "job.attach", "job.wait") and not returns_at_once


async def follow(path: str, method: str, params: Mapping[str, object]) -> AsyncGenerator[Message, None]:
    """Yield the steps of such a call as `exchange` does, and go on with the next daemon if it is cut off."""
    starts_job = method == "sandbox.exec"
    job = {"job_id": params.get("job_id") or new_job_id()} if starts_job else {"job_id": params["job_id"]}
    owns_job = starts_job and not params.get("background")
    sequel = "job.attach" if method == "job.attach" or params.get("stream") else "job.wait"
    offsets = {name: params[name] for name in ("stdout_offset", "stderr_offset") if name in params}
    params = {**params, **job}
    cut_off: Error | None = None
    waited = 0.0
    while True:
        try:
            async with aclosing(exchange(path, method, params)) as messages:
                async for message in messages:
                    waited = 0.0
                    if isinstance(message, Notification) and message.method == "job.output":
                        chunk = message.params
                        offsets[chunk["stream"] + "_offset"] = chunk["offset"] + len(base64.b64decode(chunk["base64"]))
                    elif isinstance(message, Reply):
                        cut_off = None
                    yield message
            return
        except Error as error:
            is_away = isinstance(error, UnreachableError | BackendUnavailableError | DisconnectedError)
            if isinstance(error, RunnerError) and "attach" in error.details:
                waited = 0.0  # A daemon has had the call, so this is a restart of its own.
            if cut_off is None and is_cut_off(error):
                cut_off = error
            elif cut_off is None or not (is_away or isinstance(error, NotFoundError)):
                raise
            elif not is_away or waited > RESTART_SECONDS:
                raise cut_off from error
        except BaseException:
            if cut_off and owns_job:
                await _send_cancel(path, job)
            raise
        await system.sleep(RETRY_PAUSE)
        waited += RETRY_PAUSE
        method, params = sequel, {**job, **offsets}


async def _send_cancel(path: str, job: Mapping[str, object]) -> None:
    """Cancel a job that no hang-up cancels any more, as its own call has gone with the earlier daemon."""
    with suppress(Error):
        async with aclosing(exchange(path, "job.cancel", job)) as messages:
            async for _ in messages:
                pass
