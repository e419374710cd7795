"""Judging checkpoints by what `fit` logged at their step."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from ..core.errors import BadInputError, did_you_mean
from ..core.executions import Logs
from ..core.run_directory import RunDirectory
from ..core.run_settings import RunSettings
from ..core.targets import best_first
from ..runtime.callback import Callback
from .choice import resumes_exactly
from .format import stored_checksum
from .ledger import Ledger, Row
from .retention import Retention


class MonitorCallback(Callback):
    """Keeps validation.jsonl and the summary's `best`, and deletes what retention lets go.

    Only a checkpoint at an epoch's end has a score, and only if that epoch logged `monitor`.
    """

    def __init__(self, directory: RunDirectory, settings: RunSettings) -> None:
        super().__init__()
        self._directory = directory
        self._ledger = Ledger(directory)
        self._monitor = settings.monitor or "val_loss"
        self._mode = settings.monitor_mode
        self._is_asked_for = settings.monitor is not None or settings.keep_best is not None
        self._retention = Retention(settings.keep_last, settings.keep_best)
        self._rows: dict[int, Row] | None = None
        self._resume_point: list[int] = []
        self._was_absent = False

    def begin(self) -> None:
        self._rows, self._was_absent = None, False

    def after_epoch(self, logs: Logs) -> None:
        monitor = self._monitor
        if monitor in logs or not self._is_asked_for:
            return
        validated = any(key.startswith("val_") for key in logs)
        if monitor.startswith("val_") and not validated:
            self._was_absent = True  # With `validation_freq`, a later epoch may have it.
            return
        raise BadInputError(
            f"monitor is {monitor!r}, and an epoch logs {', '.join(logs)}."
            + did_you_mean(monitor, logs)
        )

    def end(self, error: BaseException | None) -> None:
        if (
            error is None
            and self._was_absent
            and self.session.cluster.is_chief
            and not self._scores()
        ):
            message = f"no checkpoint has a value of {self._monitor!r}, so none is the best."
            self.session.notices.warn("monitor", f"{message} Does `fit` have validation data?")

    def judge(self, path: Path, metadata: Mapping[str, Any]) -> None:
        """Take in a checkpoint that has been written, or from which the run resumes."""
        if self._rows is None:
            self._rows = {row["step"]: row for row in self._ledger.rows_of_fit()}
        step, position = metadata["step"], metadata["position"]
        logs = position["logs"] if position["closed"] else {}
        fields = {"metrics": {k[4:]: v for k, v in logs.items() if k.startswith("val_")}}
        if self._monitor in logs and not self._monitor.startswith("val_"):
            fields["training"] = {self._monitor: logs[self._monitor]}
        fingerprint = stored_checksum(path)
        if any(fields.values()) and self._rows.get(step, {}).get("fingerprint") != fingerprint:
            self._rows[step] = self._ledger.add(path, metadata, fingerprint=fingerprint, **fields)
        scores = self._scores()
        ranking = best_first(scores.values(), self._mode)
        if ranking:
            metric = self._monitor[4:] if self._monitor.startswith("val_") else self._monitor
            self._directory.update_summary(
                judged_by={"metric": metric, "mode": self._mode, "target": None},
                best=self._rows[list(scores)[ranking[0]]],
            )
        if resumes_exactly(metadata):
            self._resume_point = [step]
        self._ledger.prune(self._retention, scores, self._mode, spared=self._resume_point)

    def _scores(self) -> dict[int, float]:
        validated = self._monitor.startswith("val_")
        part, key = ("metrics", self._monitor[4:]) if validated else ("training", self._monitor)
        rows = sorted((self._rows or {}).items())
        return {step: float(row[part][key]) for step, row in rows if key in row.get(part, ())}
