"""GRPO, SFT and distillation for vision-language models, on Ray."""

import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

from foveate.config import Config
from foveate.environment import Environment, Observation, Task
from foveate.errors import FoveateError, InfrastructureError, ParityError, UserError
from foveate.family import Family
from foveate.reward import Reward, Sample
from foveate.tokens import Tokens

__version__ = "0.2.0"

__all__ = [
    "Config",
    "Environment",
    "Family",
    "FoveateError",
    "InfrastructureError",
    "Observation",
    "ParityError",
    "Reward",
    "Sample",
    "Task",
    "Tokens",
    "UserError",
    "check",
    "evaluate",
    "train",
]

_ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]


def train(
    config: _ConfigSource,
    *overrides: str,
    on_step: Callable[[dict[str, float]], object] | None = None,
) -> list[dict[str, float]]:
    """Train as `foveate train` does, and return the rows of metrics.jsonl.

    `config` is the path of a YAML file, a mapping of the same shape, or a `Config`. The last two
    may hold data sets, lists of rows, functions and classes. Overrides are written as on the
    command line: `"train.steps=20"`.

    `on_step` gets the metrics of each finished step. If it returns False, the run saves a
    checkpoint and the model, and stops. The same call then goes on from there.
    """
    return _api().train(config, overrides, on_step)


def evaluate(
    config: _ConfigSource,
    *overrides: str,
    model: str | os.PathLike[str] | None = None,
    checkpoint: str | int | None = None,
    endpoint: str | None = None,
    served_as: str | None = None,
    request: Mapping[str, Any] | None = None,
    samples: int = 1,
    passing: float | None = None,
    blind: bool = False,
    rows: str | os.PathLike[str] | None = None,
    split: Literal["eval", "train"] = "eval",
) -> dict[str, Any]:
    """Score a model as `foveate eval` does, and return the scores as its `--json` writes them.

    `model` is a folder or a hub id to score in place of the config's model. The other options are
    the command's flags.
    """
    flags = {"served_as": served_as, "samples": samples, "passing": passing, "blind": blind}
    return _api().evaluate(
        config, overrides, model, checkpoint, endpoint, request, rows, split=split, **flags
    )


def check(
    config: _ConfigSource,
    *overrides: str,
    nodes: int | None = None,
    gpus: int | None = None,
    gpu_gb: float | None = None,
) -> dict[str, Any]:
    """Try every row and reward as `foveate check` does. Raise a `UserError` if the run would fail.

    Return the counts of the rows under `data`, the `plan`, the `warnings` and the `verdict`.
    """
    return _api().check(config, overrides, nodes=nodes, gpus=gpus, gpu_gb=gpu_gb)


def _api() -> Any:
    """Import the driver only when it is needed, so that `import foveate` stays fast."""
    return importlib.import_module("foveate.orchestrator.api")
