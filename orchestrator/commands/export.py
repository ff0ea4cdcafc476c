"""`foveate export`: writes a checkpoint as a Hugging Face folder, in this process, on the CPU."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from foveate.config import Config, ModelConfig
from foveate.config_file.secrets import filled_in, refuse_placeholders
from foveate.errors import DamagedCheckpoint, InfrastructureError, UserError
from foveate.objects import PythonObject
from foveate.orchestrator.cluster import downloads
from foveate.orchestrator.commands import preflight
from foveate.orchestrator.storage.checkpoints import Checkpoints
from foveate.orchestrator.storage.fingerprint import FINGERPRINT, differences, model_fingerprint
from foveate.orchestrator.storage.marker import Checkpoint
from foveate.orchestrator.storage.pins import Pins
from foveate.orchestrator.storage.run_folder import saved_config


def export(
    run: Path,
    out: Path,
    checkpoint: str,
    as_adapter: bool,
    base: str | None,
    asked: ModelConfig | None = None,
    dtype: str = "auto",
) -> tuple[int, str]:
    """Export a checkpoint of `run` to `out`, and return its step and the dtype of the weights.

    `base` says where the initial model is, if it has moved. `asked` is the model in the calling
    command's own config, whose revision is used if it names the same model. A `dtype` of `auto`
    is the one that the run computed in.
    """
    config = _config_of(run.absolute(), base)
    if as_adapter and not config.model.lora:
        raise UserError(f"{run} trained without LoRA, so it has no adapter. Leave out --adapter.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is there already. Name a new or empty folder.")
    checkpoints = Checkpoints(config)
    chosen = _choose(checkpoints, checkpoint)
    preflight.verify_model(config.model)
    now = model_fingerprint(config.model)
    if base and now["model.name"].startswith(FINGERPRINT) != chosen.identity[
        "model.name"
    ].startswith(FINGERPRINT):
        del now["model.name"]  # a hub id and a folder cannot be compared
    if changed := list(differences({key: chosen.identity[key] for key in now}, now)):
        raise UserError(f"{'; '.join(changed)}. Name the model that the run began from in --base.")

    model = config.model._resuming(chosen.legacy)
    if asked and asked.revision and asked.name == model.name:
        model = model.model_copy(update={"revision": asked.revision})
    if asked and isinstance(asked.family, PythonObject):  # config.yaml has only its name
        model = model.model_copy(update={"family": asked.family})
    config = config.model_copy(update={"model": Pins(chosen.identity).model(model)})
    downloads.here(config.model)

    from foveate.workers.learners.offline_export import export_checkpoint  # it imports torch

    location = checkpoints.location(chosen.step)
    if dtype == "auto":
        dtype = chosen.dtype or "float32"  # format 1 names none, and its release exported that
    try:
        with _offering_an_earlier_one(checkpoints, chosen.step):
            export_checkpoint(config, location, out.absolute(), chosen.step, as_adapter, dtype)
    except OSError as error:
        raise UserError(f"{out} could not be written: {error}") from None
    return chosen.step, dtype


def checkpoint_of(run: Path, checkpoint: str) -> Checkpoint:
    """Return the checkpoint of `run` that "last", "best" or a step names."""
    return _choose(Checkpoints(_config_of(run.absolute(), None)), checkpoint)


def merge(config: Config, out: Path) -> None:
    """Write the config's initial model to `out`, with its saved adapter merged in."""
    downloads.here(config.model)

    from foveate.workers.learners.offline_export import export_checkpoint

    dtype = "float32" if config.model.dtype == "auto" else config.model.dtype
    export_checkpoint(config, None, out, 0, False, dtype)


def _config_of(run: Path, base: str | None) -> Config:
    if (stored := saved_config(run)) is None:
        raise UserError(f"{run} has no config.yaml from Foveate. Name the output folder of a run.")
    if folder := stored["train"]["checkpoint_folder"]:  # the only secret that an export needs
        refuse_placeholders({f"{run / 'config.yaml'}: train.checkpoint_folder": folder})
        stored["train"]["checkpoint_folder"] = filled_in(folder, ("train", "checkpoint_folder"))
    saved = Config.model_validate(stored)
    if base and Path(base).exists():
        base = str(Path(base).absolute())
    model = saved.model
    if base and base != model.name:
        model = model.model_copy(update={"name": base, "revision": None})
    return saved.model_copy(update={"output": run, "model": model})


def _choose(checkpoints: Checkpoints, wanted: str) -> Checkpoint:
    """Return the checkpoint that `wanted` names, once its files have been verified."""
    named = {str(checkpoint.step): checkpoint for checkpoint in checkpoints.saved}
    known = named | {"last": checkpoints.last, "best": checkpoints.best}
    chosen = known.get(wanted)
    meant = [  # a checkpoint whose score cannot be read may be the best
        step
        for step in sorted(checkpoints.unreadable, reverse=True)
        if wanted in ("best", str(step))
        or (wanted == "last" and step > (chosen.step if chosen else -1))
    ]
    for step in meant + ([chosen.step] if chosen else []):
        with _offering_an_earlier_one(checkpoints, step):
            checkpoints.verify(step)
    if chosen:
        return chosen
    choices = ", ".join(name for name, checkpoint in known.items() if checkpoint)
    hint = (
        f"Choose from: {choices}." if choices else "A run saves every train.checkpoint_every steps."
    )
    raise UserError(f"{checkpoints.root} has no checkpoint '{wanted}'. {hint}")


@contextlib.contextmanager
def _offering_an_earlier_one(checkpoints: Checkpoints, step: int) -> Iterator[None]:
    """Add to a failure to load `step` how to choose an intact checkpoint."""
    try:
        yield
    except (DamagedCheckpoint, InfrastructureError) as error:
        if earlier := checkpoints.intact_before(step):
            offer = f"To use the one before it, pass --checkpoint {earlier.step}"
        else:
            others = ", ".join(str(each.step) for each in checkpoints.saved if each.step > step)
            offer = "There is no intact checkpoint before it."
            offer += f" For a later one, pass --checkpoint with one of: {others}" if others else ""
        raise type(error)(f"{error}\n{offer}") from None
