"""Trying a folder's earlier scores: which data a sweep is on, and whether it may use them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...callbacks.core.datasets import VALIDATION
from ...callbacks.scores.ledger import Fingerprint, Group, Ledger, Scoring, ValidationRow, in_order
from ...callbacks.scores.results import scored
from ...callbacks.scores.selection import claim
from ...callbacks.scores.sweeps import Candidate, DataSets, Request, come_out_the_same, identify
from ...callbacks.storage.run_directory import RunDirectory
from ...callbacks.validation_list import ValidationList
from .evaluator import Evaluator
from .held_out import HeldOut
from .reading import CheckpointReader


class Sweep(NamedTuple):
    """What a validator has been asked to do.

    Attributes:
        data: The id of its data.
        settings: A digest of all that its scores are known to depend on, but the weights.
        request: The data's name, and whether it is to pick the best. With None the data is the
            run's own validation data, as under `fitrig train`.
    """

    data: str
    settings: str
    request: Request | None = None


class EarlierScores:
    """Evaluates a checkpoint again, and compares. Every worker calls it, and the chief decides."""

    def __init__(
        self,
        directory: RunDirectory,
        ledger: Ledger,
        reader: CheckpointReader,
        evaluator: Evaluator,
        data: HeldOut,
        callbacks: ValidationList,
    ) -> None:
        self._directory, self._ledger, self._reader = directory, ledger, reader
        self._evaluator, self._data, self._callbacks = evaluator, data, callbacks
        self._from_chief = evaluator.cluster.from_chief

    def are_to_come(self, sweep: Sweep) -> bool:
        """Return whether only a score that the trainer has yet to write can name the data."""

        def ask() -> bool:
            candidates = self._candidates(sweep) if sweep.request else []
            return bool(candidates) and not any(each.rows or each.is_likely for each in candidates)

        return self._from_chief(ask)

    def place(
        self, sweep: Sweep, check: Callable[[Mapping[str, Any]], None]
    ) -> tuple[Scoring, bool]:
        """Return what the sweep's rows are filed under, and whether they pick the best.

        `check` is given the metrics of the checkpoint that is evaluated again, if one is.
        """
        name, selects = self._name(sweep)
        row = self._from_chief(lambda: self._row_to_try(name, sweep.settings))
        metrics = row and self._evaluate(row, with_callbacks=True)
        if metrics:
            check(metrics)
        is_same = come_out_the_same(row["metrics"], metrics) if row and metrics else None
        scoring = self._from_chief(lambda: self._sets().scoring(name, *sweep[:2], is_same))
        return Scoring(*scoring), selects

    def _name(self, sweep: Sweep) -> tuple[str, bool]:
        data, _, request = sweep
        if request is None:
            self._from_chief(lambda: claim(self._directory, Scoring(VALIDATION, data)))
            return VALIDATION, True
        candidates = [Candidate(*e) for e in self._from_chief(lambda: self._candidates(sweep))]
        found = identify(candidates, self._evaluate)
        name, selects = self._from_chief(lambda: self._sets().place(request, data, *found))
        return name, selects

    def _sets(self) -> DataSets:
        return DataSets(self._directory, self._ledger)

    def _candidates(self, sweep: Sweep) -> list[Candidate]:
        return self._sets().candidates(
            sweep.request or Request(), sweep.data, self._rows_to_compare
        )

    def _row_to_try(self, dataset: str, settings: str) -> ValidationRow | None:
        earlier = self._sets().earlier_sweep(dataset, settings)
        return self._first_usable(in_order(earlier.rows.values())[::-1]) if earlier else None

    def _rows_to_compare(self, group: Group) -> list[ValidationRow]:
        """Return an early row and a late one, since other data may match one by chance."""
        rows = in_order(group.rows.values())
        # With `use_ema`, the last checkpoint holds other weights than `fit` has validated.
        has_ema = getattr(self._evaluator.model.optimizer, "use_ema", False)
        ends = self._first_usable(rows), self._first_usable(rows[::-1][has_ema:])
        return list({row["checkpoint"]: row for row in ends if row}.values())

    def _first_usable(self, rows: Sequence[ValidationRow]) -> ValidationRow | None:
        """Return the first whose checkpoint is still there, with the weights that were scored."""
        for row in scored(rows):
            weights = self._reader.files.fingerprint(self._directory.path / row["checkpoint"])
            if row["metrics"] and weights == Fingerprint.of(row).weights:
                return row
        return None

    def _evaluate(
        self, row: ValidationRow, with_callbacks: bool = False
    ) -> Mapping[str, Any] | None:
        read = self._reader.read(self._directory.path / row["checkpoint"])
        problem = self._reader.load(read)
        self._directory.release(read.checkpoint.path)
        if problem is not None:
            return None

        def evaluate(callbacks: list[Any]) -> dict[str, Any]:
            return self._evaluator.evaluate(self._data, callbacks)

        metrics = (
            self._callbacks.trying(read.checkpoint, evaluate) if with_callbacks else evaluate([])
        )
        return self._from_chief(lambda: metrics)
