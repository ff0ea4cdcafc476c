"""The schema of a run's config. `make docs` writes docs/configuration.md from it."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PrivateAttr, model_validator

from foveate.config.algorithm import Aggregation, AlgorithmConfig
from foveate.config.cluster import ClusterConfig, NodesConfig
from foveate.config.data import Columns, DataConfig, SourceConfig, VideoConfig
from foveate.config.environment import EnvironmentConfig, GatewayConfig
from foveate.config.learner import LearnerConfig
from foveate.config.model import LoraConfig, ModelConfig
from foveate.config.rewards import RewardConfig
from foveate.config.rollout import ParityConfig, RolloutConfig
from foveate.config.section import Part, Section, entries
from foveate.config.tracking import TrackerName, TrackingConfig
from foveate.config.train import DifficultyConfig, TrainConfig

__all__ = [
    "Aggregation",
    "AlgorithmConfig",
    "ClusterConfig",
    "Columns",
    "Config",
    "DataConfig",
    "DifficultyConfig",
    "EnvironmentConfig",
    "GatewayConfig",
    "LearnerConfig",
    "LoraConfig",
    "ModelConfig",
    "NodesConfig",
    "ParityConfig",
    "Part",
    "RewardConfig",
    "RolloutConfig",
    "Section",
    "SourceConfig",
    "TrackingConfig",
    "TrainConfig",
    "VideoConfig",
]


def _named(value: Any) -> Any:
    return {"use": value} if isinstance(value, str) else value


class Config(Section):
    """The config of a whole run. Only `model.name`, `data.train`, `rewards` and `output` are
    required."""

    model: ModelConfig
    """The model to train."""
    data: DataConfig
    """The training and evaluation data."""
    rewards: Annotated[list[RewardConfig], entries("use")] = []
    """One reward, or a list of them. It is required unless an environment gives the reward, or the
    model learns from [the rows' replies](sft.md) or from `algorithm.teacher`."""
    environment: Annotated[EnvironmentConfig | None, BeforeValidator(_named)] = None
    """The environment or tools for multi-turn episodes."""
    rollout: RolloutConfig = RolloutConfig()
    """How completions are sampled."""
    learner: LearnerConfig = LearnerConfig()
    """How the weights are updated."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    """How advantages and the loss are computed."""
    train: TrainConfig = TrainConfig()
    """How long to train, and when to evaluate and save."""
    parity: ParityConfig = ParityConfig()
    """How far the engines' log-probs may differ from the learners' before the run stops."""
    cluster: ClusterConfig = ClusterConfig()
    """Where the run's actors go, and their timeouts and restarts."""
    trackers: list[TrackerName] = []
    """The experiment trackers that also receive metrics and episodes."""
    tracking: TrackingConfig = TrackingConfig()
    """How much is recorded."""
    output: Path
    """[The folder](metrics.md) that the run writes its metrics, checkpoints and model to."""

    # By their place, the texts whose `${NAME}` was filled in. They are saved instead of the values.
    _typed: dict[tuple[Any, ...], str] = PrivateAttr({})

    @model_validator(mode="after")
    def _has_a_reward(self) -> Self:
        if not (self.has_rewards or self.rewards_are_optional):
            raise ValueError("rewards: this key is required. Add a reward, such as number_match.")
        if not self.has_rewards or self.rewards_only_measure:
            self.algorithm.verify_without_rewards()
        if self.data.eval and self.algorithm.teacher and not self.has_rewards:
            raise ValueError(
                "data.eval needs a reward to score its rows. Add one with `weight: 0`, which is "
                "measured but not trained on, or remove data.eval."
            )
        if self.environment and "environment" in self.named_rewards:
            raise ValueError("rewards: the name environment is taken. Choose another.")
        return self

    @model_validator(mode="after")
    def _kept_images_fit(self) -> Self:
        keep = self.environment.keep_images if self.environment else None
        if keep and keep > self.data.max_images:
            raise ValueError(
                f"environment.keep_images={keep} is over data.max_images={self.data.max_images}. "
                f"Lower it, or raise data.max_images to {2 * keep} plus a row's own images."
            )
        return self

    @model_validator(mode="after")
    def _has_a_trainable_part(self) -> Self:
        if set(self.model.freeze) == {"vision", "projector", "language"}:
            raise ValueError("model.freeze lists every part, so nothing would train. Remove one.")
        return self

    @model_validator(mode="after")
    def _algorithm_fits_the_batch(self) -> Self:
        if self.rollout.group_size == 1 and not self.rewards_are_optional:
            raise ValueError(
                "rollout.group_size: 1 should be greater than or equal to 2, since an advantage "
                "compares a group's rewards. Only a run with algorithm.teacher can do with 1."
            )
        if self.algorithm.supervised and self.train.max_staleness:
            raise ValueError(
                "train.max_staleness has no meaning under sft, which samples no batch. Set it to 0."
            )
        if self.difficulty and self.algorithm.teacher:
            raise ValueError(
                "train.sample_by_difficulty skips rows whose rewards are all equal, but "
                "algorithm.teacher teaches on those too. Remove one of them."
            )
        if self.algorithm.minibatches > self.train.prompts_per_step:
            raise ValueError("algorithm.minibatches is over train.prompts_per_step. Lower it.")
        if self.algorithm.turn_discount is not None and not self.environment:
            raise ValueError(
                "algorithm.turn_discount needs episodes of several turns. Add an environment, or "
                "remove it."
            )
        overlong, limit = self.algorithm.overlong_tokens or 0, self.algorithm.length_limit
        if limit and overlong > limit:
            raise ValueError("algorithm.overlong_tokens is over algorithm.length_limit. Lower it.")
        if not limit and overlong > self.max_sampled_tokens:
            raise ValueError(
                f"algorithm.overlong_tokens is over the {self.max_sampled_tokens} tokens that an "
                "episode can sample. Lower it, or raise rollout.max_new_tokens"
                f"{' and environment.max_tokens' if self.environment else ''}."
            )
        return self

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards or (self.environment and self.environment.gives_rewards))

    @property
    def rewards_are_optional(self) -> bool:
        """Return whether the model learns from the rows' replies or from a teacher."""
        return self.algorithm.supervised or self.algorithm.teacher is not None

    @property
    def rewards_only_measure(self) -> bool:
        """Return whether optional rewards all have weight 0. Metrics then have their plain sum."""
        weights = [reward.weight for reward in self.rewards]
        if self.environment and self.environment.gives_rewards:
            weights.append(self.environment.weight)
        return self.rewards_are_optional and set(weights) == {0}

    @property
    def needs_engines(self) -> bool:
        """Return whether training generates. Under `sft`, only an evaluation with rewards does."""
        return not self.algorithm.supervised or bool(self.data.eval and self.has_rewards)

    @property
    def difficulty(self) -> DifficultyConfig | None:
        """Return `train.sample_by_difficulty`, unless it has no effect, as under `sft`."""
        return None if self.algorithm.supervised else self.train.sample_by_difficulty

    @property
    def mixes_by_size(self) -> bool:
        """Return whether an epoch holds each row of several sources once, as none has a weight."""
        weights = [source.weight for source in self.data.train]
        return bool(self.train.epochs) and len(weights) > 1 and set(weights) == {1}

    def reads_replies(self, purpose: str) -> bool:
        """Return whether training reads its "train" or "eval" rows with their own replies."""
        return self.algorithm.supervised and (purpose == "train" or not self.needs_engines)

    @property
    def named_rewards(self) -> dict[str, RewardConfig]:
        """Return the rewards by their names in metrics. A repeated name gets its index appended."""
        named: dict[str, RewardConfig] = {}
        for index, reward in enumerate(self.rewards):
            named[f"{reward.label}_{index}" if reward.label in named else reward.label] = reward
        return named

    @property
    def reward_weights(self) -> dict[str, float]:
        weights = {name: reward.weight for name, reward in self.named_rewards.items()}
        return weights | ({"environment": self.environment.weight} if self.environment else {})

    @property
    def weights_in_total(self) -> dict[str, float]:
        """Return each reward's weight in the total reward.

        Where rewards only measure, that is 1: their sum serves the metrics and the best checkpoint.
        """
        weights = self.reward_weights
        return dict.fromkeys(weights, 1.0) if self.rewards_only_measure else weights

    @property
    def max_episode_tokens(self) -> int:
        """Return the maximum number of tokens after the prompt, including observations."""
        return self.environment.max_tokens if self.environment else self.rollout.max_new_tokens

    @property
    def max_sampled_tokens(self) -> int:
        """Return the maximum number of tokens that the model can sample in one episode."""
        turns = self.environment.max_turns if self.environment else 1
        if self.expects_forks:
            return turns * min(self.rollout.max_new_tokens, self.max_episode_tokens)
        return min(turns * self.rollout.max_new_tokens, self.max_episode_tokens)

    @property
    def expects_forks(self) -> bool:
        """Return whether the settings alone show that an episode can have several sequences."""
        return bool(self.environment and (self.environment.has_window or self.environment.agent))

    @property
    def max_rollout_tokens(self) -> int:
        """Return the maximum length of a prompt with an episode, which an engine must hold."""
        return self.data.max_prompt_tokens + self.max_episode_tokens

    @property
    def max_sequence_tokens(self) -> int:
        """Return the maximum length of a prompt with an episode, or with a row's own replies."""
        sampled = self.max_episode_tokens if self.needs_engines else 0
        written = self.data.max_reply_tokens if self.algorithm.supervised else 0
        return self.data.max_prompt_tokens + max(sampled, written)
