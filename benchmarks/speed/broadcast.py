"""A raw gloo broadcast of row A's trained weights, beside Foveate's own of the same bytes."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.speed import stock
from benchmarks.speed.work import WORK

_ROUNDS = 6


def _rank(rank: int, folder: str, size: int) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    weights, times = torch.ones(size, dtype=torch.uint8), []
    for _ in range(_ROUNDS):
        dist.barrier()
        began = time.perf_counter()
        dist.broadcast(weights, 0)
        dist.barrier()  # the sender returns before the last bytes arrive
        times.append(time.perf_counter() - began)
    if rank == 0:
        _say("raw gloo", size, median(times[1:]))
    dist.destroy_process_group()


def _say(who: str, size: int, seconds: float) -> None:
    print(f"{who}: {size / 1e6:.0f} MB in {seconds:.3f} s, {size / seconds / 1e9:.2f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.broadcast", description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/bench"))
    folder = parser.parse_args().results
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("A-foveate*.json"))]
    if not (results := [result for result in results if result["device"] == "cpu"]):
        parser.error(f"{folder} has no CPU result of Foveate on row A. Run `make bench` first.")
    model = stock.model(results[0]["model"], WORK["A"])
    size = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    for result in results:
        seconds = median(step["phases"]["broadcast"] for step in result["steps"])
        _say(result["contender"], size, seconds)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_rank, (scratch, size), nprocs=2)


if __name__ == "__main__":
    main()
