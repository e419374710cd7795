"""How an export compares with the model that it was made from."""

from __future__ import annotations

import statistics
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.splits import SampleSet
from .formats import ExportError, Runner
from .post_training import is_within
from .predictor import logits_of, metrics_of, probabilities

# Of any class's probability for any sample, where both compute in float32.
_MOST_ROUNDING = 1e-3
# The share of the probability that moves to other classes, on average. More is a broken model.
_MOST_SHIFT_IN_INT8 = 0.25
_TIMED_CALLS, _MOST_SECONDS = 100, 1.0


class Measured(NamedTuple):
    logits: NDArray[Any]
    figures: dict[str, float]


def measure(runner: Runner, samples: SampleSet, size: int) -> Measured:
    logits = logits_of(runner, samples)
    figures = {"bytes": size, "latency_ms": 1000 * _seconds_for_one(runner, samples)}
    return Measured(logits, {**metrics_of(logits, samples.y), **figures})


def check(original: Measured, export: Measured, is_exact: bool, max_drop: float | None) -> None:
    """Raise if the export does not give what the original gives."""
    gaps = np.abs(probabilities(original.logits) - probabilities(export.logits))
    gap, most = (
        (gaps.max(), _MOST_ROUNDING) if is_exact else (gaps.sum(1).mean() / 2, _MOST_SHIFT_IN_INT8)
    )
    drop = original.figures["accuracy"] - export.figures["accuracy"]
    if not gap <= most:
        raise ExportError(f"The export's probabilities differ from the Keras model's by {gap:.3g}.")
    if max_drop is not None and not is_within(drop, max_drop):
        raise ExportError(
            f"The export loses {drop:.4f} of the validation accuracy, and may lose {max_drop:g}."
        )


def _seconds_for_one(runner: Runner, samples: SampleSet) -> float:
    times: list[float] = []
    for index in range(_TIMED_CALLS):
        batch = samples.inputs(np.array([index % len(samples)]))
        started = time.perf_counter()
        runner(batch)
        times.append(time.perf_counter() - started)
        if sum(times) > _MOST_SECONDS and len(times) > 4:
            break
    return statistics.median(times)
