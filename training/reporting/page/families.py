"""Runs that are forks of one another, whose shared history is drawn once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from ...runs.series import Series
from ...runs.values import finite, section
from .runs import Run


def without_shared_history(runs: Sequence[Run]) -> list[Run]:
    """Return each run from the step on at which it leaves its nearest older relative."""
    lineages = [_lineage(run) for run in runs]
    by_age = sorted(range(len(runs)), key=lambda at: len(lineages[at]))
    shown = list(runs)
    for place, at in enumerate(by_age):
        older = (_shared_steps(lineages[at], lineages[each]) for each in by_age[:place])
        if 0 < (step := max(older, default=0.0)) < math.inf:  # Else it is a copy, and no fork.
            shown[at] = _from_step(runs[at], step)
    return shown


def _lineage(run: Run) -> dict[object, float]:
    """Return, by each ancestor's id, up to which step the run has that ancestor's history."""
    found: dict[object, float] = {run.summary.get("run_id") or id(run): math.inf}
    parent, step = section(run.summary, "parent"), math.inf
    while parent:
        step = min(step, finite(parent.get("step")) or 0.0)
        found[str(parent.get("run_id") or parent.get("run"))] = step
        parent = section(parent, "parent")
    return found


def _shared_steps(one: Mapping[object, float], other: Mapping[object, float]) -> float:
    return max((min(one[key], other[key]) for key in one.keys() & other.keys()), default=0.0)


def _from_step(run: Run, step: float) -> Run:
    def cut(log: Mapping[str, Series]) -> dict[str, Series]:
        parts = ((key, series.at(series.steps >= step)) for key, series in log.items())
        return {key: part for key, part in parts if len(part)}

    return dataclasses.replace(
        run,
        per_step=cut(run.per_step),
        windows=cut(run.windows),
        evaluations=[each for each in run.evaluations if (each.step or 0) >= step],
        incidents=[each for each in run.incidents if each.step > step],
    )
