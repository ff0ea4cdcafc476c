"""The public types for writing rewards."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from PIL.Image import Image

from foveate.video import Video

Score: TypeAlias = float | Mapping[str, Any] | None
"""A reward's result: a number, a mapping of named parts with their total as `score`, or None if
the reward does not apply to the sample."""


@dataclass(frozen=True)
class Sample:
    """One completion to score, with everything that is known about its prompt."""

    completion: str  # without special tokens; the last reply if there are several
    images: Sequence[Image] = ()  # RGB, at their original size; a group's samples share them
    answer: Any = None
    row: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""  # the name of the row's data source
    messages: Sequence[Mapping[str, Any]] = ()  # the prompt, as text, image and video blocks
    prompt: str = ""  # the prompt, as the chat template rendered it, and `reply_prefix`
    seen_sizes: Sequence[tuple[int, int]] = ()  # per image, width and height after the resize
    raw: str = ""  # the completion with its special tokens
    ids: Sequence[int] = ()  # all sampled tokens
    tokens: int = 0  # the number of sampled tokens, set even if an endpoint returns no ids
    truncated: bool = False
    turns: Sequence[tuple[str, str]] = ()  # (reply, observation text) for each turn
    step: int = 0  # the number of training steps behind the weights that sampled it
    _: KW_ONLY
    box_scale: int | None = None  # what spans an image in this model's boxes; None for pixels
    image_paths: Sequence[str | None] = ()  # per image, its file or URL; None if it was inline
    reply_prefix: str = ""  # the end of `prompt`, which is also the start of the (first) reply
    videos: Sequence[Video] = ()  # per clip, as the model saw it; a group's samples share them
    turn_rewards: Sequence[float | None] = ()  # per turn, what the environment gave
    turn_images: Sequence[Sequence[Image]] = ()  # per turn, its observation's; fetched when read
    info: Mapping[str, float] = field(default_factory=dict)  # the environment's last, by name


class Reward:
    """The base class of rewards with state. Each replica is a Ray actor, built once from `args`.

    Define `state_dict(self)` and `load_state_dict(self, state)` to save the state with checkpoints.
    """

    def score(self, samples: list[Sample]) -> Sequence[Score] | Awaitable[Sequence[Score]]:
        """Return one score for each sample of a group. This method may be async."""
        raise NotImplementedError(f"{type(self).__name__} must define score(self, samples).")
