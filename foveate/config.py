"""The schema of a run's config. docs/configuration.md describes every key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from foveate.records import Sampling

Part = Literal["vision", "projector", "language"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Replicas = Count | Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _entries(key: str) -> BeforeValidator:
    """Lets a list of sections be written as one entry, and an entry as the value of `key`."""

    def expand(value: Any) -> Any:
        entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [{key: str(e)} if isinstance(e, str | Path) else e for e in entries]

    return BeforeValidator(expand)


def _whole_above_one(gpus: float) -> float:
    if gpus > 1 and gpus % 1:
        raise ValueError("Ray gives a part of one GPU, or whole ones. Round it.")
    return gpus


Gpus = Annotated[float, Field(ge=0), AfterValidator(_whole_above_one)]


def _named(value: Any) -> Any:
    return {"use": value} if isinstance(value, str) else value


class LoraConfig(Section):
    """Adapters on the linear layers of every part that is not frozen.

    A saved `adapter` brings its own layers, rank and alpha.
    """

    rank: Count = 16
    alpha: Positive | None = None
    adapter: str | None = None
    merge: bool = False


class ModelConfig(Section):
    name: str = Field(min_length=1)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    freeze: list[Part] = []
    processor: dict[str, Any] = {}
    template_args: dict[str, Any] = {}
    family: str | None = None
    trust_remote_code: bool = False
    lora: LoraConfig | None = None


class Columns(Section):
    """Which column holds what. An unset one is found by its usual names."""

    prompt: str | None = None
    images: str | list[str] | None = None
    answer: str | None = None


class SourceConfig(Section):
    """One data source. `columns`, `system_prompt` and `prompt_template` override `data`'s."""

    path: str = Field(min_length=1)
    name: str | None = None
    config: str | None = None
    split: str | None = None
    streaming: bool = False
    weight: Positive = 1.0
    limit: Count | None = None
    columns: Columns | None = None
    system_prompt: str | None = None
    prompt_template: str | None = None


Sources = Annotated[list[SourceConfig], _entries("path")]


class DataConfig(Section):
    train: Sources = Field(min_length=1)
    eval: Sources = []
    columns: Columns = Columns()
    system_prompt: str | None = None
    prompt_template: str | None = None
    shuffle: bool = True
    max_prompt_tokens: Count = 4096
    max_images: Count = 16
    max_skipped_share: Share = 0.2
    max_row_mb: Positive = 64
    max_image_mb: Positive = 32
    max_image_pixels: Count = 64_000_000
    url_timeout_s: Positive = 20
    preparers: Count = 1
    cache_mb: Positive = 1024


class RewardConfig(Section):
    use: str = Field(min_length=1)
    name: str | None = None
    style: Literal["foveate", "trl", "verl", "easyr1", "swift", "openrlhf"] = "foveate"
    weight: float = 1.0
    args: dict[str, Any] = {}
    sources: list[str] = []  # the names of the data sources that it scores; empty is all
    replicas: Count = 1
    cpus: Annotated[float, Field(ge=0)] | None = None
    gpus: Gpus = 0
    timeout_s: Positive = 300
    max_failed_share: Share = 0.25

    @property
    def label(self) -> str:
        return self.name or self.use.rpartition(":")[2]

    def scores(self, source: str) -> bool:
        return not self.sources or source in self.sources


class EnvironmentConfig(Section):
    """Episodes of several turns. `rollout.max_new_tokens` then bounds each reply."""

    use: str | None = None
    args: dict[str, Any] = {}
    tools: list[str] = []
    weight: float = 1.0
    max_turns: Count = 8
    max_tokens: Count = 2048  # of all that follows the prompt: replies and observations
    replicas: Count = 1
    cpus: Annotated[float, Field(ge=0)] | None = None
    gpus: Gpus = 0
    timeout_s: Positive = 60
    max_failed_share: Share = 0.25

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.use or self.tools):
            raise ValueError("it needs use, tools or both. Add one, or remove the section.")
        if self.args and not self.use:
            raise ValueError("args go to the class in use. Add use, or remove them.")
        return self


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "transformers", "server"] = "auto"
    replicas: Replicas = "auto"
    group_size: int = Field(8, ge=2)
    max_new_tokens: Count = 256
    temperature: float = Field(1.0, ge=0.01, le=2)  # the range in which vLLM obeys it
    top_k: Count | None = None
    top_p: float = Field(1.0, gt=0, le=1)
    ignore_eos: bool = False
    tensor_parallel: Count = 1
    gpu_memory: Annotated[float, Field(gt=0, le=1)] | None = None
    engine_args: dict[str, Any] = {}
    max_batch_tokens: Count = 65536
    servers: list[str] = []  # base URLs
    api_key: str | None = Field(None, repr=False)
    retries: int = Field(5, ge=0)

    @model_validator(mode="after")
    def _servers_fit_the_engine(self) -> Self:
        if self.servers and self.engine != "server":
            raise ValueError("servers needs engine: server. Set that, or remove the servers.")
        return self

    @property
    def server_urls(self) -> list[str]:
        return self.servers or ["http://127.0.0.1:8000"]  # where `foveate serve` listens

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.max_new_tokens, self.temperature, self.top_k, self.top_p, self.ignore_eos
        )


class LearnerConfig(Section):
    backend: Literal["fsdp", "deepspeed"] = "fsdp"
    zero_stage: Literal[1, 2, 3] = 3
    replicas: Replicas = "auto"
    shard_size: Count | None = None
    offload: Literal["none", "optimizer", "parameters"] = "none"
    lr: float = Field(1e-6, ge=0)
    part_lr: dict[Part, Annotated[float, Field(ge=0)]] = {}
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: int = Field(0, ge=0)
    weight_decay: float = Field(0.0, ge=0)
    max_grad_norm: Positive = 1.0
    max_tokens_per_pass: Count = 8192
    gradient_checkpointing: bool = False

    @model_validator(mode="after")
    def _fits_the_backend(self) -> Self:
        if self.backend == "fsdp" and self.zero_stage != 3:
            raise ValueError("zero_stage needs backend: deepspeed. FSDP always shards everything.")
        if self.backend == "deepspeed" and self.shard_size:
            raise ValueError("shard_size needs backend: fsdp. Remove one of the two.")
        if self.replicas != "auto" and self.replicas % (self.shard_size or 1):
            raise ValueError("shard_size must divide replicas. Set it to the learners on one node.")
        if self.offload == "parameters" and self.zero_stage != 3:
            raise ValueError("offload: parameters needs zero_stage: 3. Or offload the optimizer.")
        return self


Aggregation = Literal["episode", "token", "constant", "sum"]


class AlgorithmConfig(Section):
    """`name` chooses a published recipe. A key that is None takes that recipe's value."""

    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "reinforce_pp"] = (
        "grpo"
    )
    kl: float = Field(0.0, ge=0)
    clip_low: Positive | None = None
    clip_high: Positive | None = None
    aggregation: Aggregation | None = None
    epochs: Count = 1
    minibatches: Count = 1
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    dynamic_sampling: bool | None = None
    max_sampling_rounds: Count = 8
    overlong_tokens: Annotated[int, Field(ge=0)] | None = None
    mask_truncated: bool = False
    advantage: str | None = None
    loss: str | None = None


class TrainConfig(Section):
    steps: Count = 100
    prompts_per_step: Count = 8
    max_staleness: int = Field(0, ge=0)
    seed: int = Field(0, ge=0)
    eval_every: Count | None = None
    checkpoint_every: Count = 50
    keep_checkpoints: Count = 2
    checkpoint_folder: str | None = None


class ParityConfig(Section):
    """Bounds on `parity/logprob_gap`. Unset ones follow the compute dtype."""

    warn: Positive | None = None
    stop: Positive | None = None
    patience: Count = 3


class NodesConfig(Section):
    nodes: Count = 1
    gpus: Count  # in each


class ClusterConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    colocate: bool | Literal["auto"] = "auto"
    autoscale_to: NodesConfig | None = None
    timeout_s: Positive = 1800
    heartbeat_s: Positive = 120
    max_restarts: int = Field(10, ge=0)


class TrackingConfig(Section):
    rollouts_mb: float = Field(1024, ge=0)  # for rollouts/; 0 keeps none
    table_mb: float = Field(4, ge=0)  # per step, for a tracker's episodes and images
    report_every_s: Positive = 120
    wandb: dict[str, Any] = {}  # passed to wandb.init


class Config(Section):
    """A whole run. Only `model.name`, `data.train`, `rewards` and `output` are required."""

    model: ModelConfig
    data: DataConfig
    rewards: Annotated[list[RewardConfig], _entries("use")] = []
    environment: Annotated[EnvironmentConfig | None, BeforeValidator(_named)] = None
    rollout: RolloutConfig = RolloutConfig()
    learner: LearnerConfig = LearnerConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    train: TrainConfig = TrainConfig()
    parity: ParityConfig = ParityConfig()
    cluster: ClusterConfig = ClusterConfig()
    trackers: list[Literal["wandb", "tensorboard"]] = []
    tracking: TrackingConfig = TrackingConfig()
    output: Path

    @model_validator(mode="after")
    def _something_rewards(self) -> Self:
        if not (self.rewards or (self.environment and self.environment.use)):
            raise ValueError("rewards: this key is required. Add a reward, such as number_match.")
        if self.environment and "environment" in self.named_rewards:
            raise ValueError("rewards: the name environment is taken. Choose another.")
        return self

    @model_validator(mode="after")
    def _something_trains(self) -> Self:
        if set(self.model.freeze) == {"vision", "projector", "language"}:
            raise ValueError("model.freeze lists every part, so nothing would train. Remove one.")
        return self

    @model_validator(mode="after")
    def _algorithm_fits_the_batch(self) -> Self:
        if self.algorithm.minibatches > self.train.prompts_per_step:
            raise ValueError("algorithm.minibatches is over train.prompts_per_step. Lower it.")
        if (self.algorithm.overlong_tokens or 0) > self.max_sampled_tokens:
            raise ValueError("algorithm.overlong_tokens is over rollout.max_new_tokens. Lower it.")
        return self

    @property
    def named_rewards(self) -> dict[str, RewardConfig]:
        """By their names in metrics. A name that repeats gets a number."""
        named: dict[str, RewardConfig] = {}
        for index, reward in enumerate(self.rewards):
            named[f"{reward.label}_{index}" if reward.label in named else reward.label] = reward
        return named

    @property
    def reward_weights(self) -> dict[str, float]:
        weights = {name: reward.weight for name, reward in self.named_rewards.items()}
        return weights | ({"environment": self.environment.weight} if self.environment else {})

    @property
    def max_episode_tokens(self) -> int:
        return self.environment.max_tokens if self.environment else self.rollout.max_new_tokens

    @property
    def max_sampled_tokens(self) -> int:
        turns = self.environment.max_turns if self.environment else 1
        return min(turns * self.rollout.max_new_tokens, self.max_episode_tokens)

    @property
    def max_sequence_tokens(self) -> int:
        return self.data.max_prompt_tokens + self.max_episode_tokens
