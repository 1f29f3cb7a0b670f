"""The sandbox provider "agent-runner" for Inspect, which finds it by an entry point."""

from .config import AgentRunnerConfig
from .provider import AgentRunnerSandboxEnvironment

__all__ = ["AgentRunnerConfig", "AgentRunnerSandboxEnvironment"]
