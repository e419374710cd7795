"""Validating each checkpoint during training, for retention and for stopping early."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ...callbacks.harness_api import (
    Callback,
    Execution,
    Logs,
    MonitorCallback,
    RunCheckpointCallback,
    ValidationRow,
    scored,
    step_in_name,
)
from .results import reason_to_stop
from .validator import CheckpointValidator

# Is given the validation rows so far, and returns why training should stop, or None.
StopRule = Callable[[Sequence[ValidationRow]], str | None]


class ValidateDuringTrainingCallback(Callback):
    """Pauses training to validate each new checkpoint, and gives the scores to the monitor."""

    def __init__(
        self,
        checkpoints: RunCheckpointCallback,
        monitor: MonitorCallback,
        validator: CheckpointValidator,
        led_by_chief: Callable[[Callable[[], bool]], bool],
        stop_rule: StopRule | None,
    ) -> None:
        super().__init__()
        self._checkpoints = checkpoints
        self._monitor = monitor
        self._validator = validator
        self._led_by_chief = led_by_chief
        self._stop_rule = stop_rule
        self._seen_step: int | None = None

    def begin(self) -> None:
        # The run may have been killed between a checkpoint and its validation.
        self.session.after_hook(self._validate)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self.session.after_hook(self._catch_up)

    def after_epoch(self, logs: Logs) -> None:
        self.session.after_hook(self._catch_up)

    def _catch_up(self) -> None:
        if self._checkpoints.saved_step != self._seen_step:
            self._seen_step, started = self._checkpoints.saved_step, time.perf_counter()
            self._validate()
            self.session.train_meter.leave_out(time.perf_counter() - started)

    def _validate(self) -> None:
        loop = self.session.own_loop
        if self.session.progress.step and loop is not None:
            with self.session.time_spent.on("sweep"):
                loop.halted = self._led_by_chief(self._should_halt)

    def _should_halt(self) -> bool:
        self._checkpoints.wait()
        self._validator.validate_new()
        rows = self._validator.rows()
        self._monitor.take_scores(scored(rows), self._needed_later())
        verdict = self._stop_rule and self._stop_rule(rows)
        reason = (
            reason_to_stop(self._validator.results.competing(rows), self._validator.config)
            or verdict
        )
        steps_left = self.params["steps"] * self.params["epochs"] - self.session.progress.step
        if not reason or steps_left <= 0:
            return False
        self._validator.directory.update_summary(stopped_early=reason)
        return True

    def _needed_later(self) -> list[int]:
        """Return the steps of the checkpoints that the end of the run will average or test."""
        steps = [step_in_name(path) or 0 for path in self._validator.checkpoints()]
        average, best = (
            self._validator.config.average,
            self._validator.directory.read_summary()["best"],
        )
        return [*(steps[-average:] if average else ()), *([best["step"]] if best else ())]
