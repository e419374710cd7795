"""Scoring a run's checkpoints as they are saved, and pruning them by their scores."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterable, Mapping

import numpy as np

from ..backends.logs import epoch_numbers
from ..checkpoint.choice import Metadata, resumes_exactly
from ..checkpoint.format import decode, verify
from ..core.errors import BadInputError, did_you_mean
from ..core.executions import Logs
from ..core.messages import Notices
from ..core.settings import RunSettings
from ..core.targets import Criterion, best_first
from ..storage.checksums import stored_checksum
from ..storage.run_directory import RunDirectory
from .ledger import Fingerprint, ValidationRow
from .results import Checkpoint, Results
from .retention import CheckpointPruner, Retention, own_checkpoints

# Retention keeps the last checkpoint of this many calls to `fit` before the present call.
EARLIER_CALLS_KEPT = 3


class Scorer:
    """Gives each new checkpoint the scores that `fit` logged at its step, and applies retention.

    So a checkpoint has a score only if its step was validated or, for a monitor of training, ends
    an epoch. A monitor with a value for each class is judged by their mean. A `fit` that has no
    validation data goes by the scores that a validator has written.

    Args:
        directory: The run.
        settings: The monitor, and how many checkpoints to keep.
        waits_for_validator: Whether the run validates each checkpoint itself. Nothing is then
            deleted before `prune_validated`.
    """

    _epoch_ends: set[int]
    _resume_point: set[int]
    _call_ends: dict[int, int]

    def __init__(
        self, directory: RunDirectory, settings: RunSettings, waits_for_validator: bool = False
    ) -> None:
        self._directory = directory
        self._monitor = monitor = settings.monitor or "val_loss"
        self._is_validated = monitor.startswith("val_")
        metric, part = (monitor[4:], "metrics") if self._is_validated else (monitor, "training")
        self._criterion = Criterion(metric, settings.monitor_mode, part=part)
        self._is_named = settings.monitor is not None
        self._is_asked_for = self._is_named or settings.keep_best is not None
        self._retention = Retention(settings.keep_last, settings.keep_best)
        self._waits_for_validator = waits_for_validator
        self._notices = Notices()
        self._was_absent = self._asks_validator = False
        self._forget()

    def begin(self, is_first_fit: bool, has_validation_data: bool | None, notices: Notices) -> None:
        self._was_absent, self._notices = False, notices
        self._asks_validator = self._is_validated and has_validation_data is False
        if is_first_fit:
            self._forget()

    def memory(self) -> tuple[Any, ...]:
        """Return what the scorer of the run's next call needs, if that call has another list."""
        return self._pruner.files, self._epoch_ends, self._resume_point, self._call_ends

    def carry_on(self, memory: tuple[Any, ...]) -> None:
        self._forget()
        self._pruner.files, self._epoch_ends, self._resume_point, self._call_ends = memory
        for row in self._results.rows():
            self._take_score(row)

    def check_epoch(self, logs: Logs) -> None:
        """Raise if the monitor was asked for, and an epoch's logs show that it cannot be used."""
        monitor = self._monitor
        if self._waits_for_validator or not self._is_asked_for:
            return
        if monitor in logs:
            self._check_value(logs[monitor])
        elif self._is_validated and not any(key.startswith("val_") for key in logs):
            self._was_absent = True  # With `validation_freq`, a later epoch may have it.
        else:
            raise BadInputError(
                f"monitor is {monitor!r}, and an epoch logs {', '.join(logs)}."
                + did_you_mean(monitor, logs)
            )

    def check_validation(self, logs: Logs) -> None:
        if self._is_named and self._is_validated and self._monitor not in logs:
            self._warn(
                f"monitor is {self._monitor!r}, and a validation inside an epoch logs only "
                f"{', '.join(logs)}.{did_you_mean(self._monitor, logs)}"
            )

    def end(self, error: BaseException | None) -> None:
        if error is None and self._was_absent and not (self._scores or self._of_validator()[0]):
            self._warn(
                f"no checkpoint has a value of {self._monitor!r}, so none is the best. "
                "Does `fit` have validation data?"
            )

    def judge(self, path: Path, metadata: Metadata) -> None:
        """Score a checkpoint that has just been written, and then prune."""
        self._note(path, metadata)
        self._call_ends[metadata["fit"]] = metadata["step"]
        if any((fields := self._fields_of(metadata)).values()):
            self._record_best(self._add_row(path, metadata, stored_checksum(path) or "", fields))
        self._prune(metadata)

    def catch_up(self, resumed: Metadata, call_ends: Mapping[int, int]) -> None:
        """Load a resumed run's scores. A checkpoint that has lost its row gets it again.

        `call_ends` has the last saved step of each call to `fit`, by the call's number.
        """
        self._forget()
        self._call_ends.update(call_ends)
        rows = {row["step"]: row for row in self._results.rows()}
        for row in rows.values():
            self._take_score(row)
        for path, metadata in own_checkpoints(self._directory, self._directory.checkpoints):
            # The metadata is unchecked. A file that cannot be judged is never deleted either.
            with contextlib.suppress(OSError, AttributeError, LookupError, TypeError, ValueError):
                self._rebuild_row(path, metadata, rows.get(metadata["step"], {}))
                self._note(path, metadata)
        self._record_best()
        self._prune(resumed)

    def prune_validated(self, spared: Iterable[int]) -> None:
        """Prune by a validator's rows. A checkpoint stays if it is in `spared`, or has no score."""
        scores, mode = self._of_validator()
        self._pruner.prune(scores, mode, {*spared, *(self._pruner.steps - scores.keys())})

    def _forget(self) -> None:
        self._results = Results(self._directory, self._criterion, data="")
        self._pruner = CheckpointPruner(self._directory, self._retention)
        self._scores: dict[int, float] = {}
        self._has_best = False
        self._epoch_ends = set()
        self._resume_point = set()
        self._call_ends = {}

    def _check_value(self, value: Any) -> None:
        number = epoch_numbers({"": value}).get("")
        if number is None:
            raise BadInputError(
                f"monitor is {self._monitor!r}, which is neither a number nor a number for each "
                f"class, but {value!r:.80}."
            )
        if isinstance(number, list) and len(number) > 1:
            self._warn(f"{self._monitor} has {len(number)} values. Their mean is what is judged.")

    def _fields_of(self, metadata: Metadata) -> dict[str, dict[str, Any]]:
        """Return the `metrics` of a checkpoint's row and, for a monitor of training, `training`."""
        position = metadata["position"]
        encoded = position["logs"] if position["closed"] else metadata.get("validation", {})
        logs = dict(decode(encoded, [].__getitem__))
        if isinstance(logs.get(self._monitor), list):
            logs[self._monitor] = float(np.mean(logs[self._monitor]))
        validated = {key[4:]: value for key, value in logs.items() if key.startswith("val_")}
        fields = {"metrics": {k: v for k, v in validated.items() if not isinstance(v, list)}}
        if self._monitor in logs and not self._is_validated:
            fields["training"] = {self._monitor: logs[self._monitor]}
        return fields

    def _note(self, path: Path, metadata: Metadata) -> None:
        self._pruner.add(path, metadata)
        if metadata["position"]["closed"]:
            self._epoch_ends.add(metadata["step"])

    def _add_row(
        self, path: Path, metadata: Metadata, checksum: str, fields: Mapping[str, Any]
    ) -> ValidationRow:
        row = self._results.add(Checkpoint(path, checksum, metadata), **fields)
        self._take_score(row)
        return row

    def _rebuild_row(self, path: Path, metadata: Metadata, row: ValidationRow) -> None:
        fields = self._fields_of(metadata)
        is_missing = any(values.keys() - row.get(part, {}) for part, values in fields.items())
        if is_missing and metadata["resumable"] and (whole := verify(path)):
            self._add_row(path, metadata, whole.checksum, fields)

    def _take_score(self, row: ValidationRow) -> None:
        if (score := self._criterion.value_in(row)) is not None:
            self._scores[row["step"]] = score
            self._has_best |= bool(best_first([score], self._criterion.mode))

    def _record_best(self, new: ValidationRow | None = None) -> None:
        if self._has_best and not self._waits_for_validator:
            self._results.write_summary(new)

    def _prune(self, newest: Metadata) -> None:
        if self._waits_for_validator:
            return
        if resumes_exactly(newest):
            self._resume_point = {newest["step"]}
        scores, mode = self._scores, self._criterion.mode
        # With no score at all, any epoch's checkpoint may be the best.
        unjudged = self._epoch_ends if self._is_asked_for and not self._has_best else set()
        if self._asks_validator and not scores and (found := self._of_validator())[0]:
            scores, mode = found
            newest_scored = max(scores)
            unjudged = {s for s in self._pruner.steps if s > newest_scored and self._is_asked_for}
        calls = range(newest.get("fit", 1) - EARLIER_CALLS_KEPT, newest.get("fit", 1))
        call_ends = {self._call_ends.get(number, 0) for number in calls}
        self._pruner.prune(scores, mode, self._resume_point | unjudged | call_ends)

    def _of_validator(self) -> tuple[dict[int, float], str]:
        """Return the scores that a validator has given on its latest data, and their mode."""
        rows, by = self._pruner.validated(self._pruner.steps), self._criterion
        if rows and not self._is_named:  # The validator's best checkpoint must be kept.
            judged_by = (self._directory.surviving_summary() or {}).get("judged_by") or {}
            by = Criterion(judged_by.get("metric", by.metric), judged_by.get("mode", by.mode))
        latest = [row for row in rows if Fingerprint.of(row).data == Fingerprint.of(rows[-1]).data]
        scores = ((row["step"], by.value_in(row)) for row in latest)
        return {step: score for step, score in scores if score is not None}, by.mode

    def _warn(self, message: str) -> None:
        self._notices.warn(message, message)
