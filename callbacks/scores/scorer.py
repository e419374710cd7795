"""Scoring a run's checkpoints as they are saved, and pruning them by their scores."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping

from ..checkpoint.choice import Metadata, resumes_exactly
from ..checkpoint.format import decode, verify
from ..core.datasets import VALIDATION, split_key
from ..core.executions import Logs
from ..core.targets import Criterion, best_first
from ..storage.checksums import stored_checksum
from ..storage.run_directory import RunDirectory
from .ledger import Ledger, Scoring, ValidationRow, in_order
from .monitor import Monitor
from .results import Checkpoint, Results
from .retention import EARLIER_CALLS_KEPT, CheckpointPruner, Retention, own_checkpoints
from .selection import claim, selected_sweep, stated_selection

# The id of each data set that `fit` validates on, by the set's name.
DataIds = Mapping[str, str]


class Scorer:
    """Gives each new checkpoint the scores that `fit` logged at its step, and applies retention.

    So a checkpoint has a score only if its step was validated or, for a monitor of training, ends
    an epoch. Retention goes by a sweep's scores instead if `fit` has no validation data, or if the
    user has selected another data set. The chief alone calls the methods that follow `carry_on`.

    Args:
        directory: The run.
        monitor: What the scores of `fit` are judged by.
        retention: How many checkpoints to keep.
        waits_for_validator: Whether the run validates each checkpoint itself. Nothing is then
            deleted before `prune_validated`.
    """

    _epoch_ends: set[int]
    _resume_point: set[int]
    _call_ends: dict[int, int]
    _unwritten: dict[int, float]

    def __init__(
        self,
        directory: RunDirectory,
        monitor: Monitor,
        retention: Retention,
        waits_for_validator: bool = False,
    ) -> None:
        self.monitor = monitor
        self._directory, self._retention = directory, retention
        self._waits_for_validator = waits_for_validator
        self._find_data: Callable[[], DataIds] = dict
        self._data: DataIds | None = None
        self._has_data = self._has_saved = False
        self._forget()

    @property
    def saves_the_best(self) -> bool:
        """Whether a validation that is among the best gets a checkpoint, due or not."""
        return self._retention.keep_best is not None and not self._waits_for_validator

    def begin(self, is_first_fit: bool, has_data: bool, find_data: Callable[[], DataIds]) -> None:
        """Begin a call.

        Args:
            is_first_fit: Whether it is the run's first.
            has_data: Whether the call may log the monitor.
            find_data: Returns the ids of the call's data sets. It may have to wait for them.
        """
        self._has_data, self._find_data = has_data, find_data
        self._data, self._has_saved = None, False
        if is_first_fit:
            self._forget()

    def check_epoch(self, logs: Logs) -> None:
        if not self._waits_for_validator:
            self.monitor.check_epoch(logs)

    def end(self, error: BaseException | None) -> None:
        self._find_data = dict
        if error is None and self.monitor.was_absent and not (self._scores or self._of_sweep()[0]):
            self.monitor.warn(
                f"no checkpoint has a value of {self.monitor.key!r}, so none is the best. "
                "Does `fit` have validation data?"
            )

    def memory(self) -> tuple[Any, ...]:
        """Return what the scorer of the run's next call needs, if that call has another list."""
        return self._pruner.files, self._epoch_ends, self._resume_point, self._call_ends

    def carry_on(self, memory: tuple[Any, ...]) -> None:
        self._forget()
        self._pruner.files, self._epoch_ends, self._resume_point, self._call_ends = memory

    def is_among_the_best(self, step: int, logs: Logs) -> bool:
        """Return whether `keep_best` would keep a checkpoint that had these logs."""
        value, mode = self.monitor.value_in(logs), self._open().criterion.mode
        if value is None or self._is_overruled():
            return False
        # The writer's thread may have yet to score the last checkpoint.
        earlier = {**self._scores, **self._unwritten}
        values = [*(earlier[each] for each in earlier if each != step), value]
        is_kept = len(values) - 1 in best_first(values, mode)[: self._retention.keep_best]
        self._unwritten = {step: value} if is_kept else self._unwritten
        return is_kept

    def before_save(self) -> DataIds:
        """Return the ids of the call's data sets. A sweep that sees the checkpoint finds them."""
        scoring, monitor = self._open().scoring, self.monitor
        if not (self._has_saved or self._waits_for_validator):
            self._has_saved, summary = True, self._directory.surviving_summary() or {}
            if summary.get("test") and not summary.get("best"):  # It was the last checkpoint's.
                self._directory.update_summary(test=None)
            selected = scoring.data and claim(self._directory, scoring)
            if selected and selected != monitor.dataset:
                monitor.warn(
                    f"{selected!r} picks the best checkpoint, and not {monitor.key}, since a sweep "
                    "has selected it. To change that, validate on other data with select=True."
                )
        return self._data or {}

    def judge(self, path: Path, metadata: Metadata) -> None:
        """Score a checkpoint that has just been written, and then prune."""
        self._note(path, metadata)
        self._call_ends[metadata["fit"]] = metadata["step"]
        checkpoint = Checkpoint(path, stored_checksum(path) or "", metadata)
        rows = [self._add_row(checkpoint, *each) for each in self._fields_of(metadata).items()]
        own = [row for row in rows if row["dataset"] == self.monitor.dataset]
        if own:
            self._record_best(own[0])
        self._prune(metadata)

    def catch_up(self, resumed: Metadata, call_ends: Mapping[int, int]) -> None:
        """Load a resumed run's scores. A checkpoint that has lost its rows gets them again.

        `call_ends` has the last saved step of each call to `fit`, by the call's number.
        """
        self._forget()
        self._call_ends.update(call_ends)
        self._open()
        for path, metadata in own_checkpoints(self._directory, self._directory.checkpoints):
            # The metadata is unchecked. A file that cannot be judged is never deleted either.
            with contextlib.suppress(OSError, AttributeError, LookupError, TypeError, ValueError):
                self._rebuild_rows(path, metadata)
                self._note(path, metadata)
        self._record_best()
        self._prune(resumed)

    def prune_validated(self, spared: Iterable[int]) -> None:
        """Prune by a validator's rows. A checkpoint stays if it is in `spared`, or has no score."""
        scores, mode = self._of_sweep()
        self._pruner.prune(scores, mode, {*spared, *(self._pruner.steps - scores.keys())})

    def _forget(self) -> None:
        self._ledger = Ledger(self._directory)
        self._pruner = CheckpointPruner(self._directory, self._retention, self._ledger)
        self._results: Results | None = None
        self._scores: dict[int, float] = {}
        self._unwritten = {}
        self._former_bests: set[int] = set()
        self._has_best = False
        self._epoch_ends = set()
        self._resume_point = set()
        self._call_ends = {}

    def _open(self) -> Results:
        """Return the results on the call's data, and load their scores if the data is new."""
        if self._data is None:
            self._data = self._find_data()
        dataset, criterion, results = self.monitor.dataset, self.monitor.criterion, self._results
        scoring = Scoring(dataset, self._data.get(dataset))
        if results is None or (results.scoring, results.criterion) != (scoring, criterion):
            results = Results(self._directory, criterion, scoring, ledger=self._ledger)
            self._results, self._scores, self._unwritten, self._has_best = results, {}, {}, False
            for row in results.rows():
                self._take_score(row)
            self._former_bests = self._bests_on_other_data(scoring)
        return results

    def _bests_on_other_data(self, scoring: Scoring) -> set[int]:
        own, by = self._ledger.group_of(scoring), self.monitor.criterion
        found: set[int] = set()
        of_fit = (e for e in self._ledger.groups(scoring.dataset) if not e.scoring.sweep)
        for group in [each for each in of_fit if each is not own][:EARLIER_CALLS_KEPT]:
            rows = [row for row in in_order(group.rows.values()) if by.value_in(row) is not None]
            ranking = best_first((by.value_in(row) or 0.0 for row in rows), by.mode)
            found.update(rows[place]["step"] for place in ranking[:1])
        return found

    def _fields_of(self, metadata: Metadata) -> dict[Scoring, dict[str, Logs]]:
        """Return, for each of a checkpoint's rows, its `metrics` and any `training`."""
        position, data, monitor = metadata["position"], metadata.get("data_ids", {}), self.monitor
        encoded = position["logs"] if position["closed"] else metadata.get("validation", {})
        logs, found = dict(decode(encoded, [].__getitem__)), {}
        if (value := monitor.value_in(logs)) is not None:
            logs[monitor.key] = value
            if not monitor.is_validated:
                found[VALIDATION] = {"metrics": {}, "training": {monitor.key: value}}
        for key, each in logs.items():
            dataset, metric = split_key(key, data.keys() - {VALIDATION})
            if dataset is not None and not isinstance(each, list):
                found.setdefault(dataset, {"metrics": {}})["metrics"][metric] = each
        return {Scoring(dataset, data.get(dataset)): fields for dataset, fields in found.items()}

    def _note(self, path: Path, metadata: Metadata) -> None:
        self._pruner.add(path, metadata)
        if metadata["position"]["closed"]:
            self._epoch_ends.add(metadata["step"])

    def _add_row(self, checkpoint: Checkpoint, scoring: Scoring, fields: Logs) -> ValidationRow:
        path, weights, place, _ = checkpoint
        row = self._ledger.add(path, place, weights, scoring, **fields)
        if self._ledger.group_of(scoring) is self._ledger.group_of(self._open().scoring):
            self._take_score(row)
        return row

    def _rebuild_rows(self, path: Path, metadata: Metadata) -> None:
        for scoring, fields in self._fields_of(metadata).items():
            row = self._ledger.group_of(scoring).rows.get(self._ledger.name_of(path), {})
            is_missing = any(values.keys() - row.get(part, {}) for part, values in fields.items())
            if is_missing and metadata["resumable"] and (whole := verify(path)):
                self._add_row(Checkpoint(path, whole.checksum, metadata), scoring, fields)

    def _take_score(self, row: ValidationRow) -> None:
        if (score := self.monitor.criterion.value_in(row)) is not None:
            self._scores[row["step"]] = score
            self._has_best |= bool(best_first([score], self.monitor.criterion.mode))

    def _record_best(self, new: ValidationRow | None = None) -> None:
        if self._has_best and not self._waits_for_validator:
            self._open().write_summary(new)

    def _is_overruled(self) -> bool:
        """Return whether the user has selected another data set than the monitor's."""
        selection = stated_selection(self._directory.surviving_summary() or {})
        return bool(selection and selection.chosen and selection.dataset != self.monitor.dataset)

    def _prune(self, newest: Metadata) -> None:
        if self._waits_for_validator or not self._retention:
            return
        if resumes_exactly(newest):
            self._resume_point = {newest["step"]}
        scores, mode, monitor = self._scores, self.monitor.criterion.mode, self.monitor
        # With no score at all, any epoch's checkpoint may be the best.
        unjudged = self._epoch_ends if monitor.is_asked_for and not self._has_best else set()
        asks_sweep = self._is_overruled() or not (self._has_data or scores)
        if asks_sweep and (found := self._of_sweep())[0]:
            scores, mode = found
            unjudged = self._pruner.steps - scores.keys() if monitor.is_asked_for else set()
        calls = range(newest.get("fit", 1) - EARLIER_CALLS_KEPT, newest.get("fit", 1))
        call_ends = {self._call_ends.get(number, 0) for number in calls}
        spared = self._resume_point | unjudged | call_ends | self._former_bests
        self._pruner.prune(scores, mode, spared)

    def _of_sweep(self) -> tuple[dict[int, float], str]:
        """Return the scores of the sweep that picks the best checkpoint, and their mode."""
        summary, by = self._directory.surviving_summary() or {}, self.monitor.criterion
        sweep = selected_sweep(summary, self._ledger)
        if sweep and (not self.monitor.is_named or self._is_overruled()):
            judged_by = summary.get("judged_by") or {}
            by = Criterion(judged_by.get("metric", by.metric), judged_by.get("mode", by.mode))
        scores = ((step, by.value_in(row)) for step, row in self._pruner.rows_in(sweep).items())
        return {step: score for step, score in scores if score is not None}, by.mode
