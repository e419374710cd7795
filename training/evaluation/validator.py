"""Evaluating each checkpoint of a folder once, however often validation is restarted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import Notices
from ...callbacks.scores.ledger import Fingerprint, Ledger, ValidationRow, in_order, scoring_of
from ...callbacks.scores.results import Checkpoint, Results, digest, scored
from ...callbacks.storage.locks import taking_turns
from ...callbacks.storage.run_directory import RunDirectory
from ...callbacks.validation_list import ValidationList
from .averaging import average_weights, recompute_statistics
from .config import ValidationConfig
from .earlier_scores import EarlierScores, Sweep
from .evaluator import Evaluator
from .folders import PlainFolder
from .held_out import HeldOut
from .reading import CheckpointReader, Read

_LOCK = "sweep_lock"  # Its name is part of the run directory's format.

Track = Callable[[Sequence[Path]], Iterable[Path]]
# A checkpoint's name, and what its row was computed from.
_Key = tuple[str, Fingerprint]


class CheckpointValidator:
    """Loads a folder's checkpoints, and evaluates each with the validation-only list of callbacks.

    A checkpoint is done when it has a row for the same weights and the same `Scoring`. That is
    settled at the first use, by `EarlierScores`.

    Several processes may validate one folder. They take turns, and each evaluates what is left.
    Where workers evaluate together, all make the same calls. The chief decides, and writes.

    Args:
        warm_up_steps: Checkpoints up to this step, such as half-pruned ones, do not compete.
    """

    def __init__(
        self,
        directory: RunDirectory,
        evaluator: Evaluator,
        data: HeldOut,
        config: ValidationConfig,
        sweep: Sweep,
        callbacks: Iterable[Any] = (),
        warm_up_steps: int = 0,
    ) -> None:
        self.directory = directory
        self.config = config
        self.callbacks = ValidationList(callbacks, directory, config.criterion, data.samples)
        self._ledger = ledger = Ledger(directory)
        self._reader = reader = CheckpointReader(directory, evaluator)
        self._earlier = EarlierScores(directory, ledger, reader, evaluator, data, self.callbacks)
        self._sweep, self._warm_up_steps = sweep, warm_up_steps
        self._files = reader.files
        self._evaluator = evaluator
        self._cluster = evaluator.cluster
        self._data = data
        self._reported: set[_Key] = set()
        self._failed: set[tuple[Path, str]] = set()
        self._notices = Notices()

    @cached_property
    def results(self) -> Results:
        """Every worker must be the first to ask at the same point, since this may evaluate."""
        scoring, selects = self._earlier.place(self._sweep, self.config.check)
        results = Results(
            self.directory,
            self.config.criterion,
            scoring,
            selects=selects,
            is_chosen=bool(self._sweep.request and self._sweep.request.select),
            warm_up_steps=self._warm_up_steps,
            ledger=self._ledger,
        )
        self.callbacks.record_in(results, self.config.check)
        return results

    def rows(self) -> list[ValidationRow]:
        """Return the rows for this data. A run's rows outlive the checkpoints that it deletes."""
        return self._cluster.from_chief(self.results.rows)

    def checkpoints(self) -> list[Path]:
        return list(self._files.places())

    def usable(self) -> list[Mapping[str, Any]]:
        """Return the rows of the checkpoints that are whole, and still there."""
        results = self.results
        return self._cluster.from_chief(
            lambda: [
                row
                for row in scored(results.competing(results.rows()))
                if results.path_of(row).exists()
            ]
        )

    def catch_up(self) -> None:
        """Do as `validate_new` beside a trainer, as soon as the data can be told from the run's."""
        is_placed = "results" in vars(self)
        has_any = self._cluster.from_chief(lambda: bool(self.checkpoints()))
        if is_placed or (has_any and not self._earlier.are_to_come(self._sweep)):
            self.validate_new()

    def validate_new(self, track: Track = iter) -> None:
        """Write a row for each checkpoint that lacks one, and the results to the summary."""
        results = self.results
        names = self._cluster.from_chief(
            lambda: [path.name for path in self.checkpoints() if self._needs_row(path)]
        )
        waiting = [self.directory.checkpoints / name for name in names]
        self._report_earlier_rows(but=waiting)
        try:
            for path, read in zip(track(waiting), self._reader.read_ahead(waiting), strict=True):
                with self._taking_turns():
                    if self._cluster.from_chief(partial(self._needs_row, path)):
                        self._validate(read)
                self.directory.release(path)
        except BaseException:
            if self._cluster.is_chief:  # What has been evaluated so far counts.
                with contextlib.suppress(OSError, ValueError):
                    results.write_summary(is_partial=True)
            raise
        if waiting:
            self._report_earlier_rows()
        self._summarize()

    def validate_one(self, path: Path) -> ValidationRow | None:
        """Return one checkpoint's row. Of the summary, only the scores on a test set may change."""
        results = self.results
        mean = self._cluster.from_chief(lambda: self._row_if_averaged(path))
        weights = Fingerprint.of(mean).weights if mean else self._files.fingerprint(path)
        if not self._cluster.from_chief(lambda: self._is_done(path, weights or "")):
            read = self._reader.read(path)
            if mean:
                read = read._replace(
                    checkpoint=Checkpoint(path, weights or "", mean, mean["averaged"])
                )
            self._validate(read)
        self._cluster.from_chief(results.write_test)
        return self._cluster.from_chief(lambda: results.row_of(path))

    def add_average(self, count: int, training_batches: Iterable[Any] | None) -> None:
        """Write the mean of the last checkpoints, and give it a row."""
        members = self.usable()[-count:]
        if len(members) < count:
            raise BadInputError(
                f"Cannot average {count} checkpoints: {self.directory.name} has {len(members)}."
            )
        last = members[-1]
        until = f"epoch_{last['epoch']:g}" if last["step"] is None else f"step_{last['step']:08d}"
        is_plain = isinstance(self.directory, PlainFolder)
        folder = (self.directory.path if is_plain else self.directory.checkpoints) / "averages"
        mean = Checkpoint(
            folder / f"{until}_mean_of_{count}.weights.h5",
            digest(*(row["fingerprint"] for row in members)),
            {key: last.get(key) for key in ("step", "epoch", "seconds")},
            [row["checkpoint"] for row in members],
        )
        if not self._cluster.from_chief(lambda: mean.path.exists() and self._is_done(*mean[:2])):
            model, paths = self._evaluator.model, map(self.results.path_of, members)
            average_weights(model, [partial(self.load, path) for path in paths])
            if training_batches is not None:
                recompute_statistics(model, training_batches)
            self._evaluator.loader.save(mean.path, mean.place)
            self._cluster.from_chief(self.directory.after_results)
            self.load(mean.path)
            self._evaluator.evaluate(self._data, self.callbacks.selecting(mean))
        self._summarize()

    def summary_of(self, rows: Sequence[ValidationRow]) -> dict[str, Any]:
        return self._cluster.from_chief(lambda: self._checked(self.results.summary_of(rows)))

    def load(self, path: Path) -> None:
        """Put a checkpoint's weights in the model, or raise OSError."""
        problem = self._reader.load(self._reader.read(path))
        if problem is not None:
            raise OSError(f"Cannot load {path}: {problem}")

    def test_best(self, data: HeldOut) -> None:
        """Evaluate the best checkpoint on the test set, which has had no say in choosing it."""
        while (best := self._best()) and (path := self.results.path_of(best)).exists():
            problem = self._reader.load(self._reader.read(path))
            if problem is None:
                self.directory.update_summary(test=self._evaluator.evaluate(data))
                return
            self._ledger.add(
                path, best, Fingerprint.of(best).weights, scoring_of(best), error=problem
            )
        self.directory.update_summary(test=None)

    def _best(self) -> ValidationRow | None:
        """Return the run's best row, which another data set may have picked, unless it failed."""
        self._summarize()
        best = self.directory.read_summary().get("best")
        latest = best and self._ledger.group_of(scoring_of(best)).rows.get(best["checkpoint"])
        return None if "error" in (latest or {}) else best

    def _taking_turns(self) -> contextlib.AbstractContextManager[None]:
        if not self._cluster.is_chief:
            return contextlib.nullcontext()
        return taking_turns(self.directory.private / _LOCK, self._evaluator.check_for_signal)

    def _validate(self, read: Read) -> None:
        checkpoint, problem = read.checkpoint, self._reader.load(read)
        path, fingerprint = checkpoint[:2]
        if problem is None:
            self._evaluator.evaluate(self._data, self.callbacks.selecting(checkpoint))
            key = self._ledger.name_of(path), Fingerprint(fingerprint, self.results.scoring.sweep)
            self._reported.add(key)
        elif self._cluster.is_chief and path.exists():  # Else a resume has set it aside.
            self._failed.add((path, fingerprint))
            if (self.results.row_of(path, fingerprint) or {}).get("error") != problem:
                self.results.add(checkpoint, error=problem)

    def _row_if_averaged(self, path: Path) -> ValidationRow | None:
        rows = (group.rows.get(self._ledger.name_of(path), {}) for group in self._ledger.groups())
        return next((row for row in rows if "averaged" in row), None)

    def _needs_row(self, path: Path) -> bool:
        """Return whether a checkpoint has yet to be validated on this data.

        One that could not be loaded is tried again by each new validator: the cause may go.
        """
        fingerprint = self._files.fingerprint(path)
        return (path, fingerprint) not in self._failed and not self._is_done(path, fingerprint)

    def _is_done(self, path: Path, fingerprint: str) -> bool:
        return "metrics" in (self.results.row_of(path, fingerprint) or {})

    def _report_earlier_rows(self, but: Sequence[Path] = ()) -> None:
        outdated = set(map(self._ledger.name_of, but))
        for row in scored(self.results.rows()):
            key = _key(row)
            if key not in self._reported and row["checkpoint"] not in outdated:
                self._reported.add(key)
                self.callbacks.remember(row)

    def _summarize(self) -> dict[str, Any]:
        return self._cluster.from_chief(lambda: self._checked(self.results.write_summary()))

    def _checked(self, results: dict[str, Any]) -> dict[str, Any]:
        """Return the results, and warn if deleted checkpoints might have changed them."""
        reached = results["epoch_to_target"]
        unseen = None if reached is None else self._first_unseen_epoch()
        if unseen is not None and unseen < reached:
            self._notices.warn(
                "unseen",
                f"the target may have been reached before epoch {reached:g}: checkpoints from "
                f"epoch {unseen:g} on were deleted before they were validated on this data.",
            )
        return results

    def _first_unseen_epoch(self) -> float | None:
        """Return the epoch of the first checkpoint that was deleted before this data saw it."""
        seen = {row["checkpoint"] for row in self.results.rows()}
        rows = (row for e in self._ledger.groups() for row in e.rows.values())
        unseen = (row for row in scored(in_order(list(rows))) if row["checkpoint"] not in seen)
        return next((r["epoch"] for r in unseen if not self.results.path_of(r).exists()), None)


def _key(row: Mapping[str, Any]) -> _Key:
    return row["checkpoint"], Fingerprint.of(row)
