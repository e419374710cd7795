"""Which data set picks a run's best checkpoint. The summary holds it, under `selection`."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from ..core.datasets import VALIDATION
from ..core.targets import Criterion, best_first
from ..storage.run_directory import RunDirectory
from .ledger import Group, Ledger, Scoring, ValidationRow, in_order, scoring_of


class Selection(NamedTuple):
    """The data set that picks the best checkpoint, drives retention and counts towards the target.

    Attributes:
        dataset: Its name.
        data: Its id.
        sweep: The sweep whose scores the summary shows. It is empty for those of `fit`.
        chosen: Whether the user has chosen the set with `select=True`. Training then leaves it so.
    """

    dataset: str
    data: str | None = None
    sweep: str = ""
    chosen: bool = False

    @classmethod
    def of(cls, scoring: Scoring, chosen: bool = False) -> Selection:
        return cls(scoring.dataset, scoring.data, scoring.sweep, chosen)


def stated_selection(summary: Mapping[str, Any]) -> Selection | None:
    stated = summary.get("selection")
    if not (isinstance(stated, dict) and isinstance(stated.get("dataset"), str)):
        return None
    return Selection(**{key: stated[key] for key in Selection._fields if key in stated})


def selection_in(summary: Mapping[str, Any], ledger: Ledger) -> Selection | None:
    """Return a run's selection; None if the next data set to be swept is free to take it."""
    if stated := stated_selection(summary):
        return stated
    # The run is of an earlier release, or has lost its summary, or a callback logs its scores.
    for group in ledger.groups(VALIDATION):
        if any(row.get("metrics", True) for row in group.rows.values()):
            return Selection.of(group.scoring)
    return None


def claim(directory: RunDirectory, scoring: Scoring) -> str:
    """Have a trainer's own validation data pick the best, unless the user has chosen another set.

    Returns:
        The name of the set that picks the best.
    """
    before, own = stated_selection(directory.surviving_summary() or {}), Selection.of(scoring)
    if before is not None and before.chosen and before.dataset != own.dataset:
        return before.dataset
    if before is None or before._replace(sweep=own.sweep) != own:
        directory.update_summary(selection=own._asdict())
    return own.dataset


def selected_sweep(summary: Mapping[str, Any], ledger: Ledger) -> Group | None:
    """Return the sweep whose scores pick the best checkpoint, if one does."""
    selection = selection_in(summary, ledger)
    if selection is None or not selection.sweep:
        return None
    return ledger.group_of(Scoring(selection.dataset, selection.data, selection.sweep))


def criterion_in(summary: Mapping[str, Any]) -> Criterion | None:
    """Return what has picked a run's best checkpoint; None if the run has no best."""
    best, stated = summary.get("best"), summary.get("judged_by")
    if not (isinstance(best, dict) and isinstance(stated, dict)):
        return None
    metric = str(stated.get("metric"))
    part = "training" if metric in best.get("training", ()) else "metrics"
    return Criterion(metric, str(stated.get("mode")), None, part)


def ranked_rows(summary: Mapping[str, Any], ledger: Ledger) -> list[ValidationRow]:
    """Return the rows that the run's best was picked from, best first, without any average."""
    by = criterion_in(summary)
    if by is None:
        return []
    rows = in_order(ledger.group_of(scoring_of(summary["best"])).rows.values())
    rows = [row for row in rows if "averaged" not in row and by.value_in(row) is not None]
    return [rows[at] for at in best_first((by.value_in(row) or 0.0 for row in rows), by.mode)]
