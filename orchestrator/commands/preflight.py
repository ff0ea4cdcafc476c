"""Checks what can be checked within a second, before Ray starts or torch is imported."""

import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path

from foveate.actors.job_paths import is_temporary
from foveate.config import Config, ModelConfig, SourceConfig
from foveate.errors import UserError
from foveate.orchestrator.storage import length
from foveate.plugins import suggestion
from foveate.workers.algorithms.advantages import Advantages
from foveate.workers.algorithms.recipes import algorithm_of
from foveate.workers.clients.hub import is_local
from foveate.workers.data import sources
from foveate.workers.data.sampled.names import names_by_source
from foveate.workers.environments import session
from foveate.workers.rewards import scorer
from foveate.workers.tracking import rollouts


def verify(config: Config) -> None:
    """Check the task, the algorithm, the trackers and the model of a training config."""
    optional = config.rewards_are_optional
    must_score = config.data.eval if config.has_rewards else []
    verify_task(config, [*config.data.train, *config.data.eval], must_score if optional else None)
    length.verify(config)
    Advantages(algorithm_of(config))
    _verify_masking(config)
    _verify_tracking(config)
    verify_model(config.model)
    if config.algorithm.teacher:
        _verify_folder("algorithm.teacher", config.algorithm.teacher, "config.json")


def verify_task(
    config: Config, data: Sequence[SourceConfig], scored: Sequence[SourceConfig] | None = None
) -> None:
    """Check the given data sources, the rewards and the environment.

    A reward must score each of the `scored` sources, which by default are the given ones.
    """
    for source in data:
        sources.verify(source)
    for reward in config.rewards:
        scorer.verify(reward)
    _verify_sources_of_rewards(config, data if scored is None else scored)
    if config.environment:
        session.verify(config.environment)


def verify_outputs(config: Config) -> None:
    """Reject output folders inside a Ray job's working directory, which Ray deletes."""
    folder = config.train.checkpoint_folder or "://"
    for key, path in ("output", str(config.output)), ("train.checkpoint_folder", folder):
        if "://" not in path and is_temporary(path):
            raise UserError(
                f"{key}: {path} is in Ray's temporary copy of the job's folder, which Ray deletes. "
                f"Give an absolute path that all nodes share, like {key}=/mnt/shared/runs/mine."
            )


def verify_model(model: ModelConfig) -> None:
    """Check a local model and adapter. For those on the hub, `Pins` checks that they exist."""
    if model.revision and is_local(model.name):
        raise UserError(
            f"model.revision: {model.name} is a folder, and only a hub model has revisions. "
            "Remove it, with model.revision=null."
        )
    _verify_folder("model.name", model.name, "config.json")
    if model.lora and model.lora.adapter:
        _verify_folder("model.lora.adapter", model.lora.adapter, "adapter_config.json")


def _verify_masking(config: Config) -> None:
    """Reject a run that would mask every episode. `Config` allows it, since stored runs have it."""
    if config.algorithm.mask_truncated and config.rollout.ignore_eos and not config.rollout.stop:
        raise UserError(
            "rollout.ignore_eos runs every reply to its length limit, so "
            "algorithm.mask_truncated would leave them all out of the loss. Turn one off."
        )


def _verify_tracking(config: Config) -> None:
    for name in config.trackers:
        # find_spec also finds the wandb/ folder that W&B leaves behind, but that has no origin.
        if not ((found := importlib.util.find_spec(name)) and found.origin):
            raise UserError(
                f"trackers: {name} is not installed. Run `pip install {name}`, or remove it."
            )
    rollouts.verify_format(config.output / "rollouts")


def _verify_sources_of_rewards(config: Config, scored: Sequence[SourceConfig]) -> None:
    found = names_by_source(config)
    names = [name for each in found for name in each]
    for name in (name for reward in config.rewards for name in reward.sources):
        if name not in names:
            raise UserError(f"rewards: no data source is named {name}. {suggestion(name, names)}")
    if config.environment and config.environment.gives_rewards:
        return
    for source, own in zip([*config.data.train, *config.data.eval], found, strict=True):
        if source in scored and not any(x.scores(name) for x in config.rewards for name in own):
            fix = "Add it to their sources." if config.rewards else "Add one, such as exact_match."
            raise UserError(f"rewards: none scores the data source {own[0]}. {fix}")


def _verify_folder(key: str, name: str, file: str) -> None:
    if not is_local(name):
        return
    try:
        json.loads(Path(name, file).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"{key}: {Path(name, file)} cannot be read ({getattr(error, 'strerror', error)}). "
            "Name a folder that save_pretrained wrote, or a hub id."
        ) from None
