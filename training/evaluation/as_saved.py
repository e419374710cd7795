"""Validating checkpoints as they appear, so that retention knows which to keep."""

from __future__ import annotations

import time

from ...callbacks.checkpoint.ledger import Ledger
from ...callbacks.checkpoint.names import list_checkpoints, step_in_name
from ...callbacks.checkpoint.retention import Retention
from ...callbacks.checkpoint.run_checkpoints import RunCheckpointCallback
from ...callbacks.core.executions import Execution, Logs
from ...callbacks.core.run_directory import RunDirectory
from ...callbacks.core.run_settings import RunSettings
from ...callbacks.runtime.callback import Callback
from .config import ValidationConfig
from .sweep import CheckpointSweep


class ValidateAndPruneCallback(Callback):
    """Training waits while each new checkpoint is validated. None is deleted before that."""

    def __init__(
        self,
        directory: RunDirectory,
        checkpoints: RunCheckpointCallback,
        sweep: CheckpointSweep,
        settings: RunSettings,
        validation: ValidationConfig,
    ) -> None:
        super().__init__()
        self._directory = directory
        self._checkpoints = checkpoints
        self._sweep = sweep
        self._retention = Retention(settings.keep_last, settings.keep_best)
        self._metric, self._mode = validation.metric, validation.direction or "max"
        if settings.monitor is not None:
            self._metric, self._mode = settings.monitor.removeprefix("val_"), settings.monitor_mode
        self._seen_step: int | None = None

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self.session.after_hook(self._catch_up)

    def after_epoch(self, logs: Logs) -> None:
        self.session.after_hook(self._catch_up)

    def end(self, error: BaseException | None) -> None:
        if error is None and self.session.training:
            self._validate_and_prune()  # A run that was killed at its very end has some left.

    def _catch_up(self) -> None:
        if self._checkpoints.saved_step != self._seen_step:
            self._seen_step, started = self._checkpoints.saved_step, time.perf_counter()
            self._validate_and_prune()
            self.session.train_meter.leave_out(time.perf_counter() - started)

    def _validate_and_prune(self) -> None:
        self._checkpoints.wait()
        self._sweep.validate_new()
        rows = [row for row in self._sweep.rows() if "metrics" in row]
        scores = {row["step"]: float(row["metrics"][self._metric]) for row in rows}
        steps = {step_in_name(path) or 0 for path in list_checkpoints(self._directory.checkpoints)}
        best = self._directory.read_summary()["best"]  # It is yet to be tested.
        spared = (steps - scores.keys()) | ({best["step"]} if best else set())
        Ledger(self._directory).prune(self._retention, scores, self._mode, spared)
