"""The vision tower's part of a step, apart from the language passes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from foveate.records import Media
from foveate.workers.models.features import Features


class Encoded:
    """One rank's features for one step.

    Each item is encoded once, without a graph. If the tower or the projector trains, the passes add
    up their gradients in these features, and `backward` recomputes one item at a time. So the
    activations are those of one item, however many the step holds.
    """

    def __init__(
        self,
        encode: Callable[[Media], Features],
        media: Sequence[Media],
        dummies: Sequence[Media],  # keep this rank in step with those that have more images
        trains: bool,
    ) -> None:
        self._encode, self._media, self._dummies = encode, media, dummies
        self.images = sum(len(item.pictures) for item in media if item.features is None)
        with torch.no_grad():
            self._features = {item.key: encode(item) for item in media}
            for item in dummies:
                encode(item)
        if trains:  # in float32, so that small gradients add up
            self._features = tree_map(_as_leaf, self._features)

    def lookup(self, keys: Sequence[str], dtype: torch.dtype) -> list[Features]:
        def cast(x: Tensor) -> Tensor:
            return x.to(dtype) if x.is_floating_point() else x

        return [tree_map(cast, self._features[key]) for key in keys]

    def backward(self, backward: Callable[[Tensor], None]) -> None:
        """`backward` gets scalars whose gradients are those that the passes left."""
        for item in self._media:
            stored = tree_leaves(self._features.pop(item.key))
            backward(self._surrogate(item, [leaf.grad for leaf in stored]))
        for item in self._dummies:
            backward(self._surrogate(item, []))

    def _surrogate(self, item: Media, gradients: Sequence[Tensor | None]) -> Tensor:
        leaves = tree_leaves(self._encode(item))
        pairs = zip(leaves, gradients or [None] * len(leaves), strict=True)
        return torch.stack([(x.float() * (0 if g is None else g)).sum() for x, g in pairs]).sum()


def _as_leaf(feature: Tensor) -> Tensor:
    return feature.float().clone().requires_grad_() if feature.is_floating_point() else feature
