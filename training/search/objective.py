"""What a search optimizes, read from a trial's run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...callbacks.core.datasets import VALIDATION, prefix_of
from ...callbacks.core.directions import infer_mode
from ...callbacks.core.errors import BadInputError, did_you_mean
from ...callbacks.core.targets import best_first
from ...callbacks.scores.ledger import Ledger, ValidationRow
from ...callbacks.scores.results import scored, summarize, value_of
from ...callbacks.storage import json_files
from ...callbacks.storage.run_directory import RunDirectory
from ..evaluation.config import ValidationConfig
from ..runs.values import finite
from .sweep_file import Metric

_OF_THE_TARGET = {
    "optimization_metric": "maximize",
    "epoch_to_target": "minimize",
    "steps_to_target": "minimize",
    "time_to_target": "minimize",
}
_OF_CHECKPOINTS = ("val_accuracy", "val_loss")


class Objective(NamedTuple):
    name: str
    goal: str

    @classmethod
    def of(cls, metric: Metric | None, where: str, validation: ValidationConfig) -> Objective:
        name = f"val_{validation.metric}" if metric is None else metric.name
        known = (*_OF_THE_TARGET, *_OF_CHECKPOINTS)
        if name not in known:
            raise BadInputError(
                f"{where}: 'metric.name' is {name!r}, and can be {', '.join(known)}."
                + did_you_mean(name, known)
            )
        if name in _OF_THE_TARGET and validation.target is None:
            raise BadInputError(f"{where}: {name} needs a validation.target in the config.")
        usual = _OF_THE_TARGET.get(name) or f"{infer_mode(name)}imize"
        return cls(name, metric.goal if metric is not None and metric.goal else usual)

    @classmethod
    def of_script(cls, metric: Metric | None, where: str) -> Objective:
        name = "val_loss" if metric is None else metric.name
        mode = infer_mode(name)
        goal = (metric and metric.goal) or _OF_THE_TARGET.get(name) or (mode and f"{mode}imize")
        if not goal:
            raise BadInputError(
                f"{where}: the name {name!r} does not tell whether more is better. "
                "Set 'metric.goal' to maximize or minimize."
            )
        return cls(name, goal)

    def values_in(self, run: RunDirectory) -> list[float | None]:
        """Return the metric's value each time that a script's run has recorded it."""
        if self.name in _OF_THE_TARGET:
            summary = run.read_summary() if run.holds_run else {}
            has_target = (summary.get("judged_by") or {}).get("target") is not None
            return [summary.get(self.name)] if has_target else []
        name, slash, _ = self.name.partition("/")
        dataset = name if slash and not name.startswith("val_") else VALIDATION
        rows = [row.get("metrics", {}) for row in Ledger(run).rows(dataset)]
        logged = [{prefix_of(dataset) + key: value for key, value in row.items()} for row in rows]
        if not any(self.name in row for row in logged):
            logged = [json_files.parse_row(e) or {} for e in json_files.read_lines(run.metrics)]
        return [finite(row[self.name]) for row in logged if self.name in row]

    def score_of(self, values: Sequence[float | None]) -> float | None:
        """Return a script's score: for a `val_` key its best value, and for any other its last."""
        counted = values if self.name.startswith("val_") else values[-1:]
        return min(counted, key=self.cost, default=None)

    def latest(self, rows: Sequence[ValidationRow], validation: ValidationConfig) -> float | None:
        """Return the metric's value as of the last checkpoint, which early termination judges."""
        return self.value(rows if self.name in _OF_THE_TARGET else scored(rows)[-1:], validation)

    def value(self, rows: Sequence[ValidationRow], validation: ValidationConfig) -> float | None:
        """Return a trial's score so far. For a `val_` key it is the best checkpoint's."""
        if self.name in _OF_THE_TARGET:
            result: float | None = summarize(rows, validation.criterion)[self.name]
            return result
        values = [value_of(row, self.name.removeprefix("val_")) for row in rows if "metrics" in row]
        return next((values[position] for position in best_first(values, self.goal[:3])), None)

    @property
    def why_stopped(self) -> str:
        return f"its {self.name} has fallen behind other trials'"

    @property
    def if_diverged(self) -> float | None:
        """A diverged trial scores 0, except where 0 would win."""
        return 0.0 if self.goal == "maximize" else None

    def cost(self, value: float | None) -> float:
        """Return a number that is the lower the better a value is. None is worst."""
        return math.inf if value is None else -value if self.goal == "maximize" else value
