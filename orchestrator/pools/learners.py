"""The learner ranks, called as one."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import ray

from foveate.config import Config
from foveate.orchestrator.handover import Handover
from foveate.orchestrator.launch import within
from foveate.orchestrator.placement import Plan
from foveate.orchestrator.sharing import verify_shared
from foveate.orchestrator.waiting import together
from foveate.records import FeatureReaders, Lesson, Media, Probe, Ref, Update


class Learners:
    def __init__(self, actors: list[Any], timeout_s: float, handover: Handover) -> None:
        self._actors, self._timeout_s, self._handover = actors, timeout_s, handover
        handover.learners = partial(self._all, "Handing over the GPUs")

    @classmethod
    async def start(cls, actors: list[Any], config: Config, plan: Plan, handover: Handover) -> Self:
        await verify_shared(config, actors)
        timeout_s = config.cluster.timeout_s
        rendezvous = actors[0].open_rendezvous.remote(timeout_s)
        calls = together(
            actor.start.remote(config, plan.runtime, rendezvous, rank, len(actors))
            for rank, actor in enumerate(actors)
        )
        await within(timeout_s, "Starting the learners", calls)
        return cls(actors, timeout_s, handover)

    async def connect(self, engines: Sequence[Any]) -> None:
        await self._all("Connecting to the engines", "connect", engines)

    async def train(self, lessons: Sequence[Lesson], step: int) -> Update:
        bare = [
            replace(x, prompt=x.prompt.for_a_model(pixels=False, outputs=True)) for x in lessons
        ]
        return await self._on_gpus("The optimizer step", "train", ray.put(bare), step)

    async def probe(self, lessons: Sequence[Lesson]) -> Probe:
        return await self._on_gpus("The parity probe", "probe", ray.put(lessons))

    async def feature_readers(self) -> FeatureReaders | None:
        return await self._all("Asking the learners", "feature_readers")

    async def encode(self, items: Sequence[Media]) -> list[tuple[Ref, int]]:
        """Each item's features, with their bytes. As return values they belong to the driver."""
        bare = [item.keeping(pixels=False, outputs=True) for item in items]
        sizes = await self._on_gpus("Encoding images", "encode", ray.put(bare))
        return [
            (actor.take_features.remote(item.key), nbytes)
            for item, nbytes, actor in zip(items, sizes, itertools.cycle(self._actors))
        ]

    async def plain_rows_because(self) -> str | None:
        return await self._all("Asking the learners", "plain_rows_because")

    async def broadcast(self, everything: bool) -> int:
        return await self._all("The weight broadcast", "broadcast", everything)

    async def export(self, folder: Path, step: int, as_adapter: bool = False) -> None:
        await self._on_gpus("Saving the model", "export", folder, step, as_adapter)

    async def save(self, location: str) -> None:
        await self._on_gpus("Saving a checkpoint", "save", location)

    async def restore(self, location: str) -> None:
        await self._on_gpus("Loading a checkpoint", "restore", location)

    async def _on_gpus(self, doing: str, method: str, *arguments: Any) -> Any:
        await self._handover.to_learners()
        return await self._all(doing, method, *arguments)

    async def _all(self, doing: str, method: str, *arguments: Any) -> Any:
        """Call every rank, and return rank 0's answer."""
        calls = together(getattr(actor, method).remote(*arguments) for actor in self._actors)
        return (await within(self._timeout_s, doing, calls))[0]
