"""Validating checkpoints as they appear, to know which to keep and when to stop."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ...callbacks.base import Callback
from ...callbacks.checkpoint.format import step_in_name
from ...callbacks.checkpoint.retention import Pruner, Retention, own_checkpoints
from ...callbacks.checkpoint.run_checkpoints import RunCheckpointCallback
from ...callbacks.core.executions import Execution, Logs
from ...callbacks.core.settings import RunSettings
from .results import Row, reason_to_stop, scored, value_of
from .validator import CheckpointSweep

# Is shown the rows so far, and returns why training should stop, or None.
Referee = Callable[[Sequence[Row]], str | None]


class ValidateAsSavedCallback(Callback):
    """Training waits while each new checkpoint is validated. None is deleted before that."""

    def __init__(
        self,
        checkpoints: RunCheckpointCallback,
        sweep: CheckpointSweep,
        settings: RunSettings,
        led_by_chief: Callable[[Callable[[], bool]], bool],
        referee: Referee | None,
    ) -> None:
        super().__init__()
        self._checkpoints = checkpoints
        self._sweep = sweep
        self._led_by_chief = led_by_chief
        self._referee = referee
        self._pruner = Pruner(sweep.directory, Retention(settings.keep_last, settings.keep_best))
        checkpoints.on_written.append(self._pruner.add)
        self._metric, self._mode = sweep.config.metric, sweep.config.direction
        if settings.monitor is not None:
            self._metric, self._mode = settings.monitor.removeprefix("val_"), settings.monitor_mode
        self._seen_step: int | None = None

    def begin(self) -> None:
        self.session.after_hook(self._take_stock)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self.session.after_hook(self._catch_up)

    def after_epoch(self, logs: Logs) -> None:
        self.session.after_hook(self._catch_up)

    def _take_stock(self) -> None:
        if self.session.cluster.is_chief:
            for path, metadata in own_checkpoints(self._sweep.directory):
                self._pruner.add(path, metadata)
        self._judge()  # The run may have been killed between a checkpoint and what follows from it.

    def _catch_up(self) -> None:
        if self._checkpoints.saved_step != self._seen_step:
            self._seen_step, started = self._checkpoints.saved_step, time.perf_counter()
            self._judge()
            self.session.train_meter.leave_out(time.perf_counter() - started)

    def _judge(self) -> None:
        loop = self.session.own_loop
        if self.session.progress.step and loop is not None:
            loop.halted = self._led_by_chief(self._should_halt)

    def _should_halt(self) -> bool:
        self._checkpoints.wait()
        self._sweep.validate_new()
        rows = self._sweep.rows()
        self._prune(rows)
        verdict = self._referee and self._referee(rows)
        reason = reason_to_stop(self._sweep.competing(rows), self._sweep.config) or verdict
        steps_left = self.params["steps"] * self.params["epochs"] - self.session.progress.step
        if not reason or steps_left <= 0:
            return False
        self._sweep.directory.update_summary(stopped_early=reason)
        return True

    def _prune(self, rows: Sequence[Row]) -> None:
        directory = self._sweep.directory
        scores = {row["step"]: value_of(row, self._metric) for row in scored(rows)}
        steps = [step_in_name(path) or 0 for path in self._sweep.checkpoints()]
        spared = set(steps) - scores.keys()
        if self._sweep.config.average:
            spared.update(steps[-self._sweep.config.average :])
        if best := directory.read_summary()["best"]:  # It is yet to be tested.
            spared.add(best["step"])
        self._pruner.prune(scores, self._mode, spared)
