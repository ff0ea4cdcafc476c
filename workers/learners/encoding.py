"""Runs a frozen tower ahead of a rollout, for the engines and for later steps."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from foveate.records import FeatureReaders, Fetch, Media
from foveate.workers.learners.assembly import Assembly
from foveate.workers.models import features
from foveate.workers.models.families.listed import Listed
from foveate.workers.models.features import Stored
from foveate.workers.runtime import Runtime


class Encoder:
    def __init__(self, assembly: Assembly, runtime: Runtime, fetch: Fetch) -> None:
        self._assembly, self._engine, self._fetch = assembly, runtime.engine, fetch
        self.encoded: dict[str, Stored] = {}  # this rank's part of the last call, until it is taken

    @property
    def readers(self) -> FeatureReaders | None:
        """None where the tower or the projector trains, so that features outlive no update."""
        if self._assembly.tower_trains:
            return None
        family = self._assembly.pretrained.family
        vllm_takes = isinstance(family, Listed) and family.vllm_takes_features
        engines_take = {"transformers": True, "vllm": vllm_takes, "server": False}[self._engine]
        return "all" if engines_take else "learners"

    @torch.no_grad()
    def encode(self, items: Sequence[Media]) -> list[int]:
        """A collective: item n falls to rank n modulo the ranks. Returns each item's bytes.

        An item goes through the tower alone, so its features never depend on the others.
        """
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.encoded = {item.key: self._encode(item) for item in items[rank::ranks]}
        if len(self.encoded) * ranks < len(items):  # a dummy keeps this rank in step
            self._encode(min(items, key=lambda item: item.nbytes))
        self._assembly.backend.release()
        sizes: list[dict[str, int]] = [{}] * ranks
        dist.all_gather_object(sizes, {key: each.nbytes for key, each in self.encoded.items()})
        return [sizes[index % ranks][item.key] for index, item in enumerate(items)]

    def _encode(self, item: Media) -> Stored:
        assembly, outputs = self._assembly, self._fetch(item.outputs)
        inputs = features.as_tensors(outputs, assembly.dtype, assembly.device)
        return Stored.of(assembly.backend.run("encode", inputs), outputs, assembly.model)
