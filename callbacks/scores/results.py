"""Checkpoints' rows in validation.jsonl, and the one writer of `best` in summary.json."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from ..core.datasets import TEST, differ
from ..core.targets import Criterion, best_first
from ..storage.checksums import crc_of_file, stored_checksum
from ..storage.run_directory import RunDirectory
from .ledger import Fingerprint, Ledger, Scoring, ValidationRow, in_order
from .selection import Selection, stated_selection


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


def is_replaced(directory: RunDirectory, row: Mapping[str, Any] | None) -> bool:
    """Return whether a row's checkpoint has been overwritten with other weights."""
    if not row or "averaged" in row:
        return False
    found = fingerprint_of(directory.path / row["checkpoint"])
    return found not in ("unreadable", Fingerprint.of(row).weights)


class Results:
    """The results of a folder's checkpoints under one `Scoring`.

    Args:
        directory: The run, or a plain folder of checkpoints.
        criterion: What judges them.
        scoring: What gives them their scores.
        selects: Whether the results are the run's, as long as the user chooses no other data set.
        is_chosen: Whether the user has chosen this data set, with `select=True`.
        warm_up_steps: Checkpoints up to this step, such as half-pruned ones, do not compete.
        ledger: The folder's, if it has been read already.
    """

    def __init__(
        self,
        directory: RunDirectory,
        criterion: Criterion,
        scoring: Scoring,
        *,
        selects: bool = True,
        is_chosen: bool = False,
        warm_up_steps: int = 0,
        ledger: Ledger | None = None,
    ) -> None:
        self.directory = directory
        self.criterion = criterion
        self.scoring = scoring
        self.selects = selects
        self.ledger = ledger or Ledger(directory)
        self._is_chosen = is_chosen
        self._warm_up_steps = warm_up_steps
        self._deciding: list[ValidationRow] | None = None

    def rows(self) -> list[ValidationRow]:
        """Return the rows of this scoring, in order of step."""
        rows = in_order(self.ledger.group_of(self.scoring).rows.values())
        if not self.scoring.sweep:
            return rows
        metric = self.criterion.metric
        rows = [row for row in rows if metric in row.get("metrics", [metric])]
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

    def row_of(self, path: Path, weights: str | None = None) -> ValidationRow | None:
        """Return a checkpoint's row, if it is for any weights that are named."""
        row = self.ledger.group_of(self.scoring).rows.get(self.ledger.name_of(path))
        return row if row and weights in (None, Fingerprint.of(row).weights) else None

    def add(self, checkpoint: Checkpoint, **fields: Any) -> ValidationRow:
        """Add and return a row, whose `fields` are `metrics` or `error`."""
        if checkpoint.averaged:
            fields = {"averaged": list(checkpoint.averaged), **fields}
        path, weights, place, _ = checkpoint
        row = self.ledger.add(path, place, weights, self.scoring, **fields)
        self._share()
        return row

    def summary_of(self, rows: Sequence[ValidationRow]) -> dict[str, Any]:
        results = summarize(self.competing(rows) or rows, self.criterion)
        if self._recorded().get("status") == "diverged":
            results["optimization_metric"] = 0.0
        return results

    def write_summary(
        self, new: ValidationRow | None = None, is_partial: bool = False
    ) -> dict[str, Any]:
        """Return the results and, if they are the run's, bring the summary up to date.

        Args:
            new: The one row that has been added since the last call. Only the few rows that had a
                say then are compared with it, so that a sweep's time is linear.
            is_partial: Whether some checkpoints may have no row yet. The run's best then stays
                until it has one.
        """
        rows = self._deciding
        if new is None or rows is None or any(r["checkpoint"] == new["checkpoint"] for r in rows):
            rows = self.rows()
        else:
            rows = in_order([*rows, new])
        self._deciding = [row for row in _deciding(rows, self.criterion) if row is not None]
        results, recorded = self.summary_of(rows), self._recorded()
        fields = self._fields_to_write(results, recorded, is_partial)
        self._update(recorded, fields) if fields else self.write_test()
        return results

    def write_test(self) -> None:
        """If the scores are those of the test set, put the best checkpoint's in the summary."""
        if self.scoring.dataset == TEST:
            recorded = self._recorded()
            if metrics := self._test_of(recorded.get("best"), or_the_last=True):
                self._update(recorded, {"test": metrics})

    def _fields_to_write(
        self, results: dict[str, Any], recorded: Mapping[str, Any], is_partial: bool
    ) -> dict[str, Any]:
        before, best = stated_selection(recorded), recorded.get("best")
        is_chosen = before is not None and before.chosen
        is_same_set = before is not None and before.dataset == self.scoring.dataset
        if not self.selects or (is_chosen and not (is_same_set or self._is_chosen)):
            return {}
        # A monitor of training picks the best only until there is data to validate on.
        has_no_data = self.criterion.part == "training" and not self.scoring.data
        if has_no_data and before is not None and before.sweep:
            return {}
        if is_partial and not self._is_chosen and self._has_yet_to_score(best):
            return {}
        selection = Selection.of(self.scoring, self._is_chosen or (is_chosen and is_same_set))
        is_same_best = _weights_of(best) == _weights_of(results["best"])
        test = self._test_of(results["best"]) or (recorded.get("test") if is_same_best else None)
        return {**results, "selection": None if has_no_data else selection._asdict(), "test": test}

    def _has_yet_to_score(self, best: Mapping[str, Any] | None) -> bool:
        if not best or "averaged" in best or self.row_of(self.path_of(best)):
            return False
        return self.path_of(best).exists() and not is_replaced(self.directory, best)

    def _test_of(self, best: Mapping[str, Any] | None, or_the_last: bool = False) -> Any:
        """Return a checkpoint's metrics on the test set, if it has any."""
        groups = self.ledger.groups(TEST)
        if best is None and or_the_last and groups:
            best = next(reversed(scored(in_order(groups[0].rows.values()))), None)
        if best is None:
            return None
        for group in groups:
            row = group.rows.get(best["checkpoint"])
            is_present = not differ(group.scoring.data, groups[0].scoring.data)
            if row and is_present and _weights_of(row) == _weights_of(best) and "metrics" in row:
                return row["metrics"]
        return None

    def _update(self, recorded: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
        if any(recorded.get(key) != value for key, value in fields.items()):
            self.directory.update_summary(**fields)
            self._share()

    def _recorded(self) -> dict[str, Any]:
        return self.directory.surviving_summary() or {}

    def _share(self) -> None:
        if self.scoring.sweep:  # The scores that `fit` logs reach a bucket with their checkpoint.
            self.directory.after_results()


def _weights_of(row: Mapping[str, Any] | None) -> tuple[str, str | None] | None:
    return (row["checkpoint"], Fingerprint.of(row).weights) if row else None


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
