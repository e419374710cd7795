"""What the rows of validation.jsonl add up to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...callbacks.core.targets import best_first
from .config import ValidationConfig

Row = Mapping[str, Any]


def summarize(rows: Sequence[Row], config: ValidationConfig) -> dict[str, Any]:
    """Return the fields of summary.json that follow from rows in order of step."""
    scored = [row for row in rows if "metrics" in row]
    values = [float(row["metrics"][config.metric]) for row in scored]
    ranking = best_first(values, config.direction or "max")
    results = [(row["epoch"], value) for row, value in zip(scored, values, strict=True)]
    goal = config.goal
    reached = None if goal is None else goal.first_reached(results)
    return {
        "best": scored[ranking[0]] if ranking else None,
        "epoch_to_target": reached,
        "time_to_target": next((row["seconds"] for row in scored if row["epoch"] == reached), None),
        "optimization_metric": None if goal is None else goal.score(results),
    }
