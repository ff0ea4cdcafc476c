"""Ends an actor's process from outside. Ray 2.61 asks it to exit, which a frozen one cannot."""

import contextlib
from typing import NamedTuple

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class Process(NamedTuple):
    node: str
    pid: int
    born: float  # tells it from a later process with its id

    def kill(self) -> None:
        """With its children. Nobody waits for this: its node may be gone."""
        there = NodeAffinitySchedulingStrategy(self.node, soft=False)
        _kill.options(scheduling_strategy=there).remote(self.pid, self.born).future()


def this_process(_: object) -> Process:
    me = psutil.Process()
    return Process(ray.get_runtime_context().get_node_id(), me.pid, me.create_time())


@ray.remote(num_cpus=0, max_retries=0)
def _kill(pid: int, born: float) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        if abs((process := psutil.Process(pid)).create_time() - born) < 2:  # clocks get adjusted
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
