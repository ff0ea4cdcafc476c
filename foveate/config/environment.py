"""The `environment` section."""

from typing import Annotated, Any, Self

from pydantic import (
    Field,
    WrapValidator,
    model_validator,
)

from foveate.config import objects
from foveate.config.section import Count, Fraction, Gpus, Positive, Section, object_or_text


class GatewayConfig(Section):
    """These keys set up the OpenAI-compatible server that [an agent](agents.md) calls."""

    host: str = "127.0.0.1"
    """The address to listen on. With `0.0.0.0`, `base_url` names the node's address, so that
    containers and other hosts can reach it."""
    max_request_mb: Positive = 64
    """The maximum size of a request in MB, with its images."""
    reasoning: bool = True
    """Whether a reply's thinking is returned as `reasoning_content`. Otherwise it stays in
    `content`, with its marks."""


class EnvironmentConfig(Section):
    """These keys set up multi-turn episodes. See [environments](environments.md). A plain string
    is short for `use`."""

    use: str | None = None
    """The environment class: the name of a built-in, or `file.py:Name`."""
    agent: str | None = None
    """An agent in place of `use`, as `file.py:name`. It is a function `run(task, base_url)` that
    calls the model through the OpenAI API, and may return a reward."""
    gateway: GatewayConfig = GatewayConfig()
    """The server that the agent calls."""
    args: dict[str, Any] = {}
    """Keyword arguments for the class's `__init__`, or for the agent."""
    tools: list[Annotated[str, WrapValidator(object_or_text)]] = []
    """The tools that the model may call, each the name of a built-in or `file.py:name`."""
    weight: float = 1.0
    """The weight of the environment's reward in the total reward."""
    max_turns: Count = 8
    """The maximum number of model replies in an episode."""
    max_tokens: Count = 2048
    """The maximum number of tokens in an episode after the prompt, counting both replies and
    observations. The count starts again at each [fork](environments.md#tokens-and-limits)."""
    keep_images: Count | None = None
    """The model sees at least this many of the last observation images, and at most twice as
    many. By default it sees all."""
    keep_turns: Count | None = None
    """The model sees the prompt and at least this many of the last replies with their
    observations, and at most twice as many. By default it sees all."""
    replicas: Count = 1
    """The number of actors that run the environment and its tools."""
    cpus: Annotated[float, Field(ge=0)] | None = None
    """The number of CPUs that Ray reserves for each replica. By default it is at most 1."""
    gpus: Gpus = 0
    """The number of GPUs for each replica: a fraction of one, or a whole number."""
    timeout_s: Positive = 60
    """The timeout in seconds for each reset or step, including the step's tool calls, and for an
    agent's work between two requests."""
    max_failed_share: Fraction = 0.25
    """The run stops if more than this fraction of recent episodes fails."""

    @property
    def has_window(self) -> bool:
        """Return whether old images or turns leave the context."""
        return bool(self.keep_images or self.keep_turns)

    @model_validator(mode="before")
    @classmethod
    def _takes_objects(cls, value: Any) -> Any:
        return objects.section(value)

    @model_validator(mode="after")
    def _has_class_or_tools(self) -> Self:
        if not (self.use or self.tools or self.agent):
            raise ValueError("it needs use, tools or both, or an agent. Add one, or remove it.")
        if self.agent and (self.use or self.tools):
            raise ValueError(
                "an agent runs its own tools and its own environment. Remove use and tools, or "
                "remove agent."
            )
        if self.args and not (self.use or self.agent):
            raise ValueError(
                "args are passed to the class that `use` names. Set it, or remove them."
            )
        return self

    @property
    def gives_rewards(self) -> bool:
        return bool(self.use or self.agent)
