"""Checkpoints' rows in validation.jsonl, and the one writer of `best` in summary.json."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from ..core.targets import Criterion, best_first
from ..storage.checksums import crc_of_file, stored_checksum
from ..storage.run_directory import RunDirectory
from .ledger import Fingerprint, Ledger, ValidationRow, in_order


class Checkpoint(NamedTuple):
    """A checkpoint that is about to be evaluated.

    Attributes:
        fingerprint: Changes with the checkpoint's content.
        place: Its `step`, `epoch` and `seconds`, as far as they are known.
        averaged: If the checkpoint is the mean of others, their names.
    """

    path: Path
    fingerprint: str
    place: Mapping[str, Any]
    averaged: Sequence[str] = ()


def fingerprint_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        return stored_checksum(path) or f"{crc_of_file(path):08x}"
    return "unreadable"


def digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:8]


class Results:
    """The results of a folder's checkpoints on one set of data.

    Args:
        directory: The run, or a plain folder of checkpoints.
        criterion: What judges them.
        data: A digest of all that the results depend on, other than the weights. It is empty for
            the scores that `fit` logs.
        warm_up_steps: Checkpoints up to this step, such as half-pruned ones, do not compete.
    """

    def __init__(
        self, directory: RunDirectory, criterion: Criterion, data: str, warm_up_steps: int = 0
    ) -> None:
        self.directory = directory
        self.criterion = criterion
        self.data = data
        self.ledger = Ledger(directory)
        self._warm_up_steps = warm_up_steps
        self._deciding: list[ValidationRow] | None = None

    def rows(self) -> list[ValidationRow]:
        """Return the rows for this data, in order of step."""
        if not self.data:
            return self.ledger.rows_of_fit()
        metric = self.criterion.metric
        rows = [
            row
            for row in self.ledger.rows()
            if Fingerprint.of(row).data == self.data and metric in row.get("metrics", [metric])
        ]
        if not self.directory.rows_outlive_checkpoints:
            rows = [row for row in rows if self.path_of(row).exists()]
        present = {row["checkpoint"]: row["fingerprint"] for row in rows}
        # An average is of the weights that its members had then.
        return [
            row
            for row in rows
            if "averaged" not in row
            or Fingerprint.of(row).weights == digest(*(present.get(n, "") for n in row["averaged"]))
        ]

    def competing(self, rows: Sequence[ValidationRow]) -> list[ValidationRow]:
        after = self._warm_up_steps
        return [row for row in rows if not after or (row["step"] or 0) > after]

    def path_of(self, row: Mapping[str, Any]) -> Path:
        return self.directory.path / str(row["checkpoint"])

    def row_of(self, path: Path, fingerprint: str | None = None) -> ValidationRow | None:
        """Return a checkpoint's row, if it is for this data and for any weights that are named."""
        row = self.ledger.row_of(path)
        weights, data = Fingerprint.of(row) if row else (None, None)
        return row if data == self.data and fingerprint in (None, weights) else None

    def add(self, checkpoint: Checkpoint, **fields: Any) -> ValidationRow:
        """Add and return a row, whose `fields` are `metrics` or `error`."""
        if checkpoint.averaged:
            fields = {"averaged": list(checkpoint.averaged), **fields}
        fingerprint = Fingerprint(checkpoint.fingerprint, self.data)
        row = self.ledger.add(checkpoint.path, checkpoint.place, fingerprint, **fields)
        self._share()
        return row

    def summary_of(self, rows: Sequence[ValidationRow]) -> dict[str, Any]:
        results = summarize(self.competing(rows) or rows, self.criterion)
        if self._recorded().get("status") == "diverged":
            results["optimization_metric"] = 0.0
        return results

    def write_summary(self, new: ValidationRow | None = None) -> dict[str, Any]:
        """Bring the summary up to date, and return its results.

        Args:
            new: The one row that has been added since the last call. Only the few rows that had a
                say then are compared with it, so that a sweep's time is linear.
        """
        rows = self._deciding
        if new is None or rows is None or any(r["checkpoint"] == new["checkpoint"] for r in rows):
            rows = self.rows()
        else:
            rows = in_order([*rows, new])
        self._deciding = [row for row in _deciding(rows, self.criterion) if row is not None]
        results, recorded = self.summary_of(rows), self._recorded()
        if any(recorded.get(key) != value for key, value in results.items()):
            stale = {} if recorded.get("best") == results["best"] else {"test": None}
            self.directory.update_summary(**results, **stale)
            self._share()
        return results

    def _recorded(self) -> dict[str, Any]:
        return self.directory.surviving_summary() or {}

    def _share(self) -> None:
        if self.data:  # The scores that `fit` logs reach a bucket with their checkpoint.
            self.directory.after_results()


def summarize(rows: Sequence[ValidationRow], by: Criterion) -> dict[str, Any]:
    """Return the fields of summary.json. An average can be the best, but reaches no target."""
    best, reaching, soonest = _deciding(rows, by)
    first, goal = reaching or {}, by.target
    results = [] if soonest is None else [(soonest["epoch"], value_of(soonest, by.metric))]
    return {
        "judged_by": {"metric": by.metric, "mode": by.mode, "target": goal and goal.value},
        "best": best,
        "epoch_to_target": first.get("epoch"),
        "steps_to_target": first.get("step"),
        "time_to_target": first.get("seconds"),
        "optimization_metric": goal and goal.score(results),
    }


def scored(rows: Sequence[ValidationRow]) -> list[ValidationRow]:
    """Return the rows of checkpoints that training wrote, and that could be evaluated."""
    return [row for row in rows if "metrics" in row and "averaged" not in row]


def value_of(row: ValidationRow, metric: str) -> float:
    return float(row["metrics"][metric])


def _deciding(rows: Sequence[ValidationRow], by: Criterion) -> list[ValidationRow | None]:
    """Return the best row, the first to reach the target, and the one with the highest score."""
    measured = [(row, value) for row in rows if (value := by.value_in(row)) is not None]
    ranking, goal = best_first((value for _, value in measured), by.mode), by.target
    best = measured[ranking[0]][0] if ranking else None
    if goal is None:
        return [best, None, None]
    values = [(row, value) for row, value in measured if "averaged" not in row]
    first = next((row for row, value in values if not goal.shortfall(value)), None)
    scores = [(goal.score([(row["epoch"] or 0, value)]), row) for row, value in values]
    known = [(score, row) for score, row in scores if score is not None]
    return [best, first, max(known, key=lambda pair: pair[0])[1] if known else None]
