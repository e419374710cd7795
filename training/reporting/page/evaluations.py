"""What a run's validation found, and what it is judged by."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....callbacks.core.targets import best_first, infer_mode
from .series import Series, number

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Evaluation:
    """A checkpoint, a mean of several, or an epoch of `fit` that was validated and not saved."""

    step: float | None
    epoch: float | None
    values: dict[str, float] = field(default_factory=dict)  # With `val_`, unless of training.
    checkpoint: str | None = None
    averaged: int = 0  # Of how many checkpoints it is the mean.
    error: str | None = None


@dataclass(frozen=True)
class Criterion:
    key: str
    mode: str
    target: float | None


def section(mapping: Row, key: str) -> Row:
    """Return the mapping under a key. A user's own config may have anything there."""
    value = mapping.get(key)
    return value if isinstance(value, Mapping) else {}


def numbers_in(mapping: Row, prefix: str = "") -> dict[str, float]:
    return {prefix + key: n for key, value in mapping.items() if (n := number(value)) is not None}


def finite(value: Any) -> float | None:
    found = number(value)
    return found if found is not None and math.isfinite(found) else None


def from_row(row: Row) -> Evaluation:
    averaged, error = row.get("averaged"), row.get("error")
    return Evaluation(
        step=finite(row.get("step")),
        epoch=finite(row.get("epoch")),
        values=numbers_in(section(row, "metrics"), "val_") | numbers_in(section(row, "training")),
        checkpoint=str(row.get("checkpoint")),
        averaged=len(averaged) if isinstance(averaged, list) else 0,
        error=None if error is None else str(error),
    )


def gather(rows: Sequence[Row], windows: Mapping[str, Series]) -> list[Evaluation]:
    """Return the checkpoints' rows and the other validations in metrics.jsonl, in order of step."""
    saved = [from_row(row) for row in rows]
    unsaved: dict[float, dict[str, float]] = {}
    for key, series in windows.items():
        if key.startswith("val_"):
            for step, value in zip(series.steps.tolist(), series.values.tolist(), strict=True):
                unsaved.setdefault(step, {})[key] = value
    for evaluation in saved:
        if evaluation.step is not None and not evaluation.averaged:
            unsaved.pop(evaluation.step, None)
    epochs: dict[float, float] = {}
    if unsaved and "epoch" in windows:
        known = windows["epoch"].finite()
        epochs = dict(zip(known.steps.tolist(), known.values.tolist(), strict=True))
    found = saved + [Evaluation(step, epochs.get(step), values) for step, values in unsaved.items()]
    return sorted(found, key=lambda e: (e.step is None, e.step or 0, e.averaged))


def criterion_of(summary: Row, config: Row, evaluations: Sequence[Evaluation]) -> Criterion:
    """Return what the summary says the run was judged by, else what its config says."""
    stated = section(summary, "judged_by") or section(config, "validation")
    if "metric" not in stated:
        stated = {"metric": config.get("monitor") or "loss", "mode": config.get("monitor_mode")}
    metric = str(stated["metric"]).removeprefix("val_")
    of_training = any(metric in evaluation.values for evaluation in evaluations)
    mode = stated.get("mode")
    return Criterion(
        key=metric if of_training else f"val_{metric}",
        mode=str(mode) if mode in ("max", "min") else infer_mode(metric) or "max",
        target=finite(stated.get("target")),
    )


def best_of(summary: Row, evaluations: Sequence[Evaluation], by: Criterion) -> Evaluation | None:
    """Return the summary's best. A run that has none yet, or saves nothing, may still have one."""
    if stated := section(summary, "best"):
        return from_row(stated)
    ranking = best_first((e.values.get(by.key, math.nan) for e in evaluations), by.mode)
    return evaluations[ranking[0]] if ranking else None
