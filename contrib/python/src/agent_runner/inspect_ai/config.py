"""What a task says about its sandboxes."""

import re
import tomllib
from pathlib import Path
from typing import Self

from pydantic import BaseModel, field_validator, model_validator

from ..types import Backend, BackendKind, Limits, Network, Policy, SandboxOptions


class AgentRunnerConfig(BaseModel, frozen=True, extra="forbid"):
    """The settings of each sample's sandbox. By default that is a jail with the host's programs, and no network."""

    image: str | None = None
    dockerfile: str | None = None
    """The path of a Dockerfile to build the image from. Its directory is the context."""
    build_allowed_hosts: tuple[str, ...] | None = None
    """The hosts that the Dockerfile's RUN steps may reach."""
    backend: BackendKind | None = None
    profile: str | None = None
    user: str | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    network: Network | None = None
    allowed_hosts: tuple[str, ...] | None = None
    limits: Limits = Limits()

    def __hash__(self) -> int:
        # Inspect groups samples by their config, and `env` has no hash.
        return hash((self.image, self.dockerfile))

    @field_validator("dockerfile")
    @classmethod
    def _make_absolute(cls, path: str | None) -> str | None:
        return path and str(Path(path).absolute())

    @model_validator(mode="after")
    def _has_one_image(self) -> Self:
        if self.image and self.dockerfile:
            raise ValueError("give either image or dockerfile")
        return self

    @classmethod
    def of(cls, config: BaseModel | str | None) -> Self:
        """Return the settings for a task's config. A string is a TOML file, a Dockerfile, or else an image."""
        if config is None:
            return cls()
        if isinstance(config, cls):
            return config
        if not isinstance(config, str) or config.endswith((".yaml", ".yml")):
            raise ValueError(f"agent-runner takes an image, a Dockerfile, a TOML file or a {cls.__name__}: {config!r}")
        path = Path(config)
        if path.suffix == ".toml":
            settings = tomllib.loads(path.read_text())
            if isinstance(settings.get("dockerfile"), str):
                settings["dockerfile"] = str(path.parent / settings["dockerfile"])
            return cls.model_validate(settings)
        if re.fullmatch(r"Dockerfile(\..+)?|.+\.Dockerfile", path.name):
            return cls(dockerfile=config)
        return cls(image=config)

    def sandbox_options(self, image: str | None) -> SandboxOptions:
        hosts = None if self.allowed_hosts is None else list(self.allowed_hosts)
        return SandboxOptions(
            backend=Backend(kind=self.backend, profile=self.profile, image=image),
            user=self.user,
            cwd=self.cwd,
            env=self.env,
            policy=Policy(network=self.network, allowed_hosts=hosts),
            limits=self.limits,
        )
