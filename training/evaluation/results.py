"""What the rows of validation.jsonl add up to. Rows are given in order of step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...callbacks.core.targets import best_first
from .config import ValidationConfig

Row = Mapping[str, Any]


def summarize(rows: Sequence[Row], config: ValidationConfig) -> dict[str, Any]:
    """Return the fields of summary.json. An average can be the best, but reaches no target."""
    goal, trained = config.goal, [row for row in scored(rows) if row["epoch"] is not None]
    results = [(row["epoch"], value_of(row, config.metric)) for row in trained]
    reaching = (r for r in scored(rows) if goal and not goal.shortfall(value_of(r, config.metric)))
    first: Row = next(reaching, {})
    return {
        "judged_by": {"metric": config.metric, "mode": config.direction, "target": config.target},
        "best": best_of([row for row in rows if "metrics" in row], config),
        "epoch_to_target": first.get("epoch"),
        "steps_to_target": first.get("step"),
        "time_to_target": first.get("seconds"),
        "optimization_metric": None if goal is None else goal.score(results),
    }


def reason_to_stop(rows: Sequence[Row], config: ValidationConfig) -> str | None:
    """Return why training need not go on. It depends on the rows alone, so a resume agrees."""
    rows, goal = scored(rows), config.goal
    values = [value_of(row, config.metric) for row in rows]
    if config.stop_at_target and goal and not all(map(goal.shortfall, values)):
        return f"validation {config.metric} has reached its target of {config.target:g}"
    since_best = len(rows) - 1 - next(iter(best_first(values, config.direction)), -1)
    if config.patience is not None and since_best >= config.patience:
        checkpoints = "a checkpoint" if since_best == 1 else f"{since_best} checkpoints"
        return f"validation {config.metric} has not improved for {checkpoints}"
    return None


def scored(rows: Sequence[Row]) -> list[Row]:
    """Return the rows of checkpoints that training wrote, and that could be evaluated."""
    return [row for row in rows if "metrics" in row and "averaged" not in row]


def best_of(rows: Sequence[Row], config: ValidationConfig) -> Row | None:
    ranking = best_first((value_of(row, config.metric) for row in rows), config.direction)
    return rows[ranking[0]] if ranking else None


def value_of(row: Row, metric: str) -> float:
    return float(row["metrics"][metric])
