"""The life of Inspect's sandboxes: one for each sample, on an image that may have to be built first."""

import asyncio
import hashlib
import secrets
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from inspect_ai.util import SandboxEnvironment, SandboxEnvironmentConfigType, sandboxenv

from .. import AsyncClient, errors
from ..types import Backend, NetworkPolicy
from .config import AgentRunnerConfig
from .environment import LiveSandboxEnvironment

LABEL = {"created_by": "inspect"}
"""The metadata by which `inspect sandbox cleanup` tells Inspect's sandboxes from the caller's others."""

# Inspect calls a provider's class, and hands its methods nothing in common but the config.
_built_images: dict[AgentRunnerConfig, str] = {}
_undeleted: defaultdict[SandboxEnvironmentConfigType | None, set[str]] = defaultdict(set)


@sandboxenv(name="agent-runner")
class AgentRunnerSandboxEnvironment(LiveSandboxEnvironment):
    """A sample's sandbox, on the daemon at $AGENT_RUNNER_SOCKET, or else on the installed one."""

    @classmethod
    def config_files(cls) -> list[str]:
        return ["agent-runner.toml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> AgentRunnerConfig:
        return AgentRunnerConfig.model_validate(config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        settings = AgentRunnerConfig.of(config)
        if settings.dockerfile:
            _built_images[settings] = await _build(Path(settings.dockerfile), settings)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings = AgentRunnerConfig.of(config)
        options = settings.sandbox_options(_built_images[settings] if settings.dockerfile else settings.image)
        options["metadata"] = {**LABEL, "task": task_name}
        # The id is noted first, so that task_cleanup also finds a sandbox whose creation was cancelled too late.
        options["id"] = sandbox_id = "inspect-" + secrets.token_hex(8)
        _undeleted[config].add(sandbox_id)
        sandbox = await AsyncClient().create_sandbox(**options)
        return {"default": cls(sandbox, default_timeout=(settings.limits.timeout_ms or 0) / 1000)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            sandbox_id = environment.as_type(cls).sandbox.id
            await _delete(sandbox_id)
            _undeleted[config].discard(sandbox_id)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        for sandbox_id in sorted(_undeleted.pop(config, ())):
            if cleanup:
                # The eval has reported a daemon that is away, and the next `inspect sandbox cleanup` finds the rest.
                with suppress(errors.UnreachableError):
                    await _delete(sandbox_id)
            else:
                print(f"Kept a sandbox. To delete it: inspect sandbox cleanup agent-runner {sandbox_id}")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        found = [info.id async for info in AsyncClient().sandbox.iter_sandboxes(metadata=LABEL)]
        if id is not None and id not in found:
            raise SystemExit(f"Inspect has no sandbox {id!r}. It has: {', '.join(found) or 'none'}")
        for sandbox_id in [id] if id else found:
            await _delete(sandbox_id)
            print(f"Deleted {sandbox_id}")


async def _delete(sandbox_id: str) -> None:
    with suppress(errors.NotFoundError):
        await AsyncClient().sandbox.delete(sandbox_id)


async def _build(dockerfile: Path, settings: AgentRunnerConfig) -> str:
    """Build an image, and return its digest. Its name stays, so that the next eval finds its steps in the cache."""
    image = await AsyncClient().image.build(
        "inspect-" + hashlib.sha256(bytes(dockerfile)).hexdigest()[:16],
        path=str(dockerfile.parent),
        dockerfile=await asyncio.to_thread(dockerfile.read_bytes),
        backend=Backend(kind=settings.backend, profile=settings.profile),
        policy=NetworkPolicy(allowed_hosts=list(settings.build_allowed_hosts or ()) or None),
    )
    return image.digest
