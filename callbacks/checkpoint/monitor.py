"""Scoring checkpoints, and deleting those that retention does not keep."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterable, Mapping

import numpy as np

from ..backends.logs import epoch_numbers
from ..base import Callback
from ..core.errors import BadInputError, did_you_mean
from ..core.executions import Logs
from ..core.settings import RunSettings
from ..core.targets import best_first
from ..storage.checksums import stored_checksum
from ..storage.run_directory import RunDirectory
from .choice import resumes_exactly
from .format import decode, verify
from .ledger import Fingerprint, Ledger, ValidationRow
from .retention import CheckpointPruner, Retention, own_checkpoints


class MonitorCallback(Callback):
    """Scores checkpoints, records the best in the summary, and deletes those that are not kept.

    The scores are those that `fit` logs. So a checkpoint has one only if its step was validated or,
    for a monitor of training, ends an epoch. A monitor with a value for each class is judged by
    their mean. A `fit` that has no validation data goes by the scores of a validator beside it.

    A loop that validates each checkpoint itself calls `expect_scores`, and then `take_scores`.
    """

    def __init__(self, directory: RunDirectory, settings: RunSettings) -> None:
        super().__init__()
        self._directory = directory
        self._monitor = settings.monitor or "val_loss"
        self._is_validated = self._monitor.startswith("val_")
        self._metric = self._monitor[4:] if self._is_validated else self._monitor
        self._mode = settings.monitor_mode
        self._is_named = settings.monitor is not None
        self._is_asked_for = self._is_named or settings.keep_best is not None
        self._retention = Retention(settings.keep_last, settings.keep_best)
        self._reads_logs = True
        self._was_absent = self._has_caught_up = self._asks_validator = False
        self._begin_run()

    def _begin_run(self) -> None:
        self._ledger = Ledger(self._directory)
        self._pruner = CheckpointPruner(self._directory, self._retention)
        self._rows: dict[int, ValidationRow] = {}
        self._scores: dict[int, float] = {}
        self._best: int | None = None
        self._epoch_ends: set[int] = set()
        self._resume_point: set[int] = set()

    def expect_scores(self, metric: str, mode: str) -> None:
        """Go by a validator's rows and, unless `monitor` is set, by this metric of theirs."""
        self._reads_logs = self._is_asked_for = False
        if not self._is_named:
            self._metric, self._mode = metric, mode

    def take_scores(self, rows: Iterable[ValidationRow], spared: Iterable[int]) -> None:
        """Prune by a validator's rows. A checkpoint that is in `spared` or has no row stays."""
        self._scores = {}
        for row in rows:
            self._add_score(row)
        unscored = self._pruner.steps - self._scores.keys()
        self._pruner.prune(self._scores, self._mode, {*spared, *unscored})

    def begin(self) -> None:
        self._was_absent = False
        has_no_data = self.session.call.has_validation_data is False
        self._asks_validator = self._is_validated and has_no_data
        # Where hooks are called by hand, a resume comes before this.
        if self.session.training and self.session.fit_number == 1 and not self._has_caught_up:
            self._begin_run()

    def after_epoch(self, logs: Logs) -> None:
        monitor = self._monitor
        if not self._is_asked_for:
            return
        if monitor in logs:
            self._check(logs[monitor])
        elif self._is_validated and not any(key.startswith("val_") for key in logs):
            self._was_absent = True  # With `validation_freq`, a later epoch may have it.
        else:
            raise BadInputError(
                f"monitor is {monitor!r}, and an epoch logs {', '.join(logs)}."
                + did_you_mean(monitor, logs)
            )

    def after_validation(self, logs: Logs) -> None:
        if self._is_named and self._is_validated and self._monitor not in logs:
            self._warn(
                f"monitor is {self._monitor!r}, and a validation inside an epoch logs only "
                f"{', '.join(logs)}.{did_you_mean(self._monitor, logs)}"
            )

    def end(self, error: BaseException | None) -> None:
        self._has_caught_up = False
        if error is None and self._was_absent and not (self._scores or self._of_validator()[0]):
            self._warn(
                f"no checkpoint has a value of {self._monitor!r}, so none is the best. "
                "Does `fit` have validation data?"
            )

    def judge(self, path: Path, metadata: Mapping[str, Any]) -> None:
        """Score a checkpoint that has just been written, and then prune."""
        step, fields = metadata["step"], self._fields_of(metadata)
        self._note(path, metadata)
        if any(fields.values()):
            row = self._ledger.add(path, metadata, Fingerprint(stored_checksum(path)), **fields)
            self._add_score(row)
            rivals = [step] if self._best is None else [self._best, step]
            if step == self._best or self._best_of(rivals) == step:
                self._record_best(self._scores if step == self._best else rivals)
        self._prune(metadata)

    def catch_up(self, resumed_from: Path, resumed: Mapping[str, Any]) -> None:
        """Load a resumed run's scores. A checkpoint that has lost its row gets it again."""
        self._begin_run()
        self._has_caught_up = True
        for row in self._ledger.rows_of_fit() if self._reads_logs else ():
            self._add_score(row)
        for path, metadata in own_checkpoints(self._directory, self._directory.checkpoints):
            # The metadata is unchecked. A file that cannot be judged is never deleted either.
            with contextlib.suppress(OSError, AttributeError, LookupError, TypeError, ValueError):
                self._rebuild_row(path, metadata)
                self._note(path, metadata)
        self._record_best(self._scores)
        self._prune(resumed)

    def _rebuild_row(self, path: Path, metadata: Mapping[str, Any]) -> None:
        fields, row = self._fields_of(metadata), self._rows.get(metadata["step"], {})
        is_missing = any(values.keys() - row.get(part, {}) for part, values in fields.items())
        if is_missing and metadata["resumable"] and (whole := verify(path)):
            self._add_score(self._ledger.add(path, metadata, Fingerprint(whole.checksum), **fields))

    def _check(self, value: Any) -> None:
        number = epoch_numbers({"": value}).get("")
        if number is None:
            raise BadInputError(
                f"monitor is {self._monitor!r}, which is neither a number nor a number for each "
                f"class, but {value!r:.80}."
            )
        if isinstance(number, list) and len(number) > 1:
            self._warn(f"{self._monitor} has {len(number)} values. Their mean is what is judged.")

    def _fields_of(self, metadata: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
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

    def _note(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self._pruner.add(path, metadata)
        if metadata["position"]["closed"]:
            self._epoch_ends.add(metadata["step"])

    def _add_score(self, row: ValidationRow) -> None:
        self._rows[row["step"]] = row
        values = row.get("metrics" if self._is_validated else "training", {})
        with contextlib.suppress(KeyError, TypeError, ValueError):
            self._scores[row["step"]] = float(values[self._metric])

    def _best_of(self, steps: Iterable[int]) -> int | None:
        scored = sorted(step for step in steps if step in self._scores)
        ranking = best_first((self._scores[step] for step in scored), self._mode)
        return scored[ranking[0]] if ranking else None

    def _record_best(self, steps: Iterable[int]) -> None:
        self._best = self._best_of(steps)
        if self._best is not None:
            self._directory.update_summary(
                judged_by={"metric": self._metric, "mode": self._mode, "target": None},
                best=self._rows[self._best],
            )

    def _prune(self, newest: Mapping[str, Any]) -> None:
        if not self._reads_logs:
            return
        if resumes_exactly(newest):
            self._resume_point = {newest["step"]}
        scores, mode = self._scores, self._mode
        # With no score at all, any of them may be the best.
        unjudged = self._epoch_ends if self._is_asked_for and self._best is None else set()
        if self._asks_validator and not scores and (found := self._of_validator())[0]:
            scores, mode = found
            newest_scored = max(scores)
            unjudged = {s for s in self._pruner.steps if s > newest_scored and self._is_asked_for}
        self._pruner.prune(scores, mode, self._resume_point | unjudged)

    def _of_validator(self) -> tuple[dict[int, float], str]:
        """Return the scores that a validator has given on its latest data, and their mode."""
        rows = self._pruner.validated(self._pruner.steps)
        metric, mode, scores = self._metric, self._mode, {}
        if rows and not self._is_named:  # Its best checkpoint must be among those that are kept.
            judged_by = (self._directory.surviving_summary() or {}).get("judged_by") or {}
            metric, mode = judged_by.get("metric", metric), judged_by.get("mode", mode)
        for row in rows:
            if Fingerprint.of(row).data == Fingerprint.of(rows[-1]).data:
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    scores[row["step"]] = float(row["metrics"][metric])
        return scores, mode

    def _warn(self, message: str) -> None:
        if self.session.cluster.is_chief:
            self.session.notices.warn(message, message)
