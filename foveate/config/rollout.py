"""The `rollout` section, and `parity`, which limits how far it differs from the learner."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from foveate.config.section import Count, Positive, Replicas, Section
from foveate.records import Sampling


def _stop_strings(value: Any) -> Any:
    strings = value if isinstance(value, list | tuple) else [value]
    for each in strings:
        if not (isinstance(each, str) and each):
            raise ValueError(
                f"each stop string must be text that is not empty, and one is {each!r}. Put it in "
                'quotes, like ["###", "Observation:"]. Give a token as its text, and [] for none.'
            )
    return strings


class RolloutConfig(Section):
    """These keys choose the inference engine and how it samples."""

    engine: Literal["auto", "vllm", "transformers", "server"] = "auto"
    """The inference engine that generates completions. `auto` is vLLM on GPUs and Transformers
    on CPUs. `server` uses [vLLM servers that you start yourself](servers.md)."""
    replicas: Replicas = "auto"
    """The number of engines. `auto` is one on CPUs, and otherwise [fills the
    GPUs](clusters.md#the-plan)."""
    group_size: Count = 8
    """The number of completions to sample for each prompt (TRL's `num_generations`). It can be 1
    only with `algorithm.teacher`."""
    max_new_tokens: Count = 256
    """The maximum number of tokens in a completion. With an environment, it limits each reply."""
    reply_prefix: str = ""
    """Text that [begins every reply](data.md#beginning-the-reply). It is part of the prompt, so
    it is not trained, and rewards see it at the start of the completion."""
    temperature: float = Field(1.0, ge=0.01, le=2)
    """The sampling temperature. It is limited to the range in which vLLM applies it unchanged."""
    top_k: Count | None = None
    """Set this to k to sample only from the k most likely tokens. The learner applies the same
    filter to its log-probs."""
    top_p: float = Field(1.0, gt=0, le=1)
    """The threshold for nucleus sampling: only the most likely tokens that add up to this
    probability are sampled. The learner applies the same filter to its log-probs."""
    stop: Annotated[list[str], BeforeValidator(_stop_strings)] = []
    """One string or several that [end a reply](models.md#where-a-reply-ends). The string stays in
    the reply, and in the loss."""
    ignore_eos: bool = False
    """Whether to ignore stop tokens, so that every reply runs to `max_new_tokens` or to a `stop`
    string."""
    tensor_parallel: Count | Literal["auto"] = "auto"
    """The number of GPUs for each vLLM engine, all on one node. `auto` is more than 1 only if
    [the model needs it](clusters.md#what-auto-chooses), and never for a server."""
    gpu_memory: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of a GPU's memory that vLLM may use (its `gpu_memory_utilization`). It
    defaults to 0.85, or to at most 0.7 on a GPU that is shared with a learner."""
    engine_args: dict[str, Any] = {}
    """Extra engine arguments for vLLM."""
    max_batch_tokens: Count = 65536
    """The maximum number of tokens in the Transformers engine's KV cache at one time. Other
    engines ignore it."""
    servers: list[str] = []
    """The base URLs of the servers, for `engine: server`. An empty list means
    `http://127.0.0.1:8000`."""
    api_key: str | None = Field(None, repr=False)
    """The API key for the servers, or for `foveate eval --endpoint`. For servers it defaults to
    the variable `VLLM_API_KEY`."""
    retries: int = Field(5, ge=0)
    """How many times a failed request to a server or an endpoint is retried."""

    @model_validator(mode="after")
    def _servers_fit_the_engine(self) -> Self:
        if self.servers and self.engine != "server":
            raise ValueError("servers needs engine: server. Set that, or remove the servers.")
        return self

    @property
    def engine_gpus(self) -> int:
        """Return `tensor_parallel`, or 1 while it is still `auto`."""
        return 1 if self.tensor_parallel == "auto" else self.tensor_parallel

    @property
    def server_urls(self) -> list[str]:
        return self.servers or ["http://127.0.0.1:8000"]  # where `foveate serve` listens

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.max_new_tokens,
            self.temperature,
            self.top_k,
            self.top_p,
            self.ignore_eos,
            tuple(self.stop),
        )


class ParityConfig(Section):
    """These keys limit [`parity/logprob_gap`](architecture.md#weights-and-parity), the mean
    absolute difference between the engines' and the learners' log-probs."""

    warn: Positive | None = None
    """A gap above this logs a warning. It defaults to 0.001, or to 0.1 in half precision."""
    stop: Positive | None = None
    """A gap above this stops the run. It defaults to 0.02, or to 0.5 in half precision, and to at
    least `warn`."""
    patience: Count = 3
    """The run stops after this many warnings in a row."""
