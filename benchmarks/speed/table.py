"""Stored results as a Markdown table."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.speed.cell import CONTENDERS

Result = dict[str, Any]


def table(folder: Path) -> str:
    results = [json.loads(path.read_text()) for path in folder.glob("[A-E]-*.json")]
    results.sort(key=lambda result: (result["row"], list(CONTENDERS).index(result["contender"])))
    header = ["Row", "Contender", "Steps", "Median s", "Range", "Rollout", "Learn", "Broadcast"]
    header += ["Peak GB", "Images encoded", "Speed against TRL", "Time against bare"]
    lines = [header, ["---"] * len(header), *(list(_line(one, results)) for one in results)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _line(result: Result, results: list[Result]) -> Iterator[str]:
    steps, seconds = result["steps"], _seconds(result)
    yield from (result["row"], result["contender"], str(len(steps)), f"{seconds:.1f}")
    times = [step["seconds"] for step in steps]
    yield f"{min(times):.1f} to {max(times):.1f}" if len(times) > 1 else ""
    for phase in "rollout", "learn", "broadcast":
        has = phase in steps[0]["phases"]
        yield f"{median(step['phases'][phase] for step in steps):.2f}" if has else ""
    yield f"{result['peak_bytes'] / 1e9:.1f}"
    yield f"{median(step['images_encoded'] for step in steps):.0f}"
    trl, bare = (_fastest(name, result, results) for name in ("trl", "bare"))
    yield f"{trl / seconds:.1f}x" if trl else ""
    yield f"{seconds / bare:.2f}x" if bare else ""


def _seconds(result: Result) -> float:
    return median(step["seconds"] for step in result["steps"])


def _fastest(name: str, like: Result, results: Iterable[Result]) -> float | None:
    """The step of this contender's fastest mode, on the same row, model and device."""
    same = (r for r in results if all(r[key] == like[key] for key in ("row", "model", "device")))
    return min((_seconds(r) for r in same if r["contender"].startswith(name)), default=None)
