"""The public type for writing losses."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tokens:
    """The input of a loss: some whole episodes, padded to [episodes, tokens].

    A loss returns a tensor of that shape. `old_logprobs` come from the learner, at the weights that
    the step began with. Those are the weights that sampled only if `train.max_staleness` is 0.
    """

    logprobs: Tensor  # under the current weights; the gradient flows through these
    old_logprobs: Tensor  # under the weights at the start of the step
    advantages: Tensor  # [episodes, 1], or [episodes, tokens] with `algorithm.turn_discount`
    mask: Tensor  # True on sampled tokens; elsewhere the log-probs are 0
    _: KW_ONLY
    entropy: Tensor | None = None  # of each token's distribution; the gradient flows through it too
    engine_logprobs: Tensor | None = None  # as the engine reported them when it sampled
    reference_logprobs: Tensor | None = None  # before training; None unless `algorithm.kl` is set

    @property
    def log_ratio(self) -> Tensor:
        """Return `logprobs - old_logprobs`, clamped so that its exp and gradient stay finite."""
        return (self.logprobs - self.old_logprobs).clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
