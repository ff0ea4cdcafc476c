"""Turns metrics.jsonl into the page's curves, totals and warnings."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from foveate.workers.tracking.health import Health

_MAX_POINTS = 1000


def summary(rows: Iterable[dict[str, Any]], ignore_eos: bool) -> dict[str, Any]:
    health, warnings, last, comparable_from = Health(ignore_eos), [], 0, 0
    steps: dict[str, array[float]] = defaultdict(lambda: array("d"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for row in rows:
        not_finite = {"grad_norm": math.nan} if "grad_norm" in row else {}  # it is stored as null
        row = {k: v for k, v in row.items() if isinstance(v, int | float) and math.isfinite(v)}
        warnings += health.see(not_finite | row)
        last, comparable_from = row["step"], row.pop("eval/comparable_from", comparable_from)
        for name in row.keys() - {"step"}:
            steps[name].append(last)
            values[name].append(row[name])
    return {
        "step": last,
        "comparableFrom": comparable_from,
        "warnings": warnings,
        "curves": {name: _curve(steps[name], values[name]) for name in sorted(steps)},
        "totals": {name: _finite(sum(each)) for name, each in values.items()},
    }


def _curve(steps: "array[float]", values: "array[float]") -> dict[str, np.ndarray]:
    """Return at most `_MAX_POINTS` points. Each is the mean of the steps since the one before."""
    starts = np.arange(0, len(steps), math.ceil(len(steps) / _MAX_POINTS))
    ends = np.append(starts[1:], len(steps))
    means = np.add.reduceat(np.asarray(values), starts) / (ends - starts)
    return {"x": np.asarray(steps)[ends - 1].astype(int), "y": means}


def points(axis: np.ndarray) -> list[Any]:
    """Convert an axis for JSON. It stays an array until then, as a list takes far more memory."""
    if axis.dtype == int:
        return list(axis.tolist())
    return [_finite(float(f"{value:.5g}")) for value in axis]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
