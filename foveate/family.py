"""The hooks that adapt Foveate to one family of models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from foveate.config import Part


class Family:
    """The base class of model families. Subclass it and set `model.family: file.py:Name`.

    Your subclass extends the model's built-in family: a hook that you do not override, and a call
    through `super()`, reach the built-in one. The defaults here serve the models that have none.
    """

    separate_images = False
    """True if the processor's output for an image never depends on the row's other images.
    Rows that share an image then share its pixels and its features."""

    vllm_adapters = False
    """True if vLLM applies a LoRA adapter to this model's language layers."""

    box_scale: int | None = None
    """The number that spans an image in the boxes that the model writes, such as 1000. None if
    it writes pixels of the resized image."""

    def __init__(self, config: Any) -> None:
        self.config = config  # the model's Transformers config

    def part(self, parameter: str) -> Part | None:
        """Return the part that a named parameter belongs to, or None to infer it from the
        model's structure."""
        return None

    def seen_size(self, outputs: Mapping[str, Any]) -> tuple[int, int] | None:
        """Return the width and height that one image was resized to, given its processor outputs.

        Return None if the image was tiled or padded. Rewards then get the size that the processor
        was given.
        """
        return None

    def logits(self, raw: Tensor) -> Tensor:
        """Apply the scaling and soft-capping that the model's `forward` applies to raw logits."""
        text = self.config.get_text_config()
        if scale := getattr(text, "logit_scale", None):
            raw = raw * scale
        if divisor := getattr(text, "logits_scaling", None):
            raw = raw / divisor
        if cap := getattr(text, "final_logit_softcapping", None):
            raw = (raw / cap).tanh() * cap
        return raw

    def vllm_inputs(self, outputs: Mapping[str, Tensor]) -> Mapping[str, Tensor] | None:
        """Return the processor's outputs in the form that vLLM's model takes, or None to let
        vLLM process the images itself."""
        return None

    def stored(self, name: str, tensor: Tensor) -> tuple[str, Tensor]:
        """Convert a name and tensor from the form that Transformers saves to the form in the
        hub's checkpoints, which vLLM loads."""
        return name, tensor

    def vllm_refusal(self, device: str, dtype: str) -> str | None:
        """Return why vLLM cannot run this model correctly here, and the fix, or None if it can."""
        return None

    def _standardize(self, model: Any) -> None:
        """Make a loaded model behave as most Transformers models do. For built-in families."""
