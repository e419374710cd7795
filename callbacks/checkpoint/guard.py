"""Stopping a run whose loss is no longer finite."""

from __future__ import annotations

import math

from ..base import Callback
from ..core.errors import DivergedError
from ..core.executions import Execution, Logs


class NonFiniteGuardCallback(Callback):
    """Raises `DivergedError` at the first loss that is NaN or infinite, once it has been logged.

    It watches the loss before any scaling, so gradients that overflow under loss scaling, and are
    skipped for it, do not count. It must stand before the checkpoint callback.
    """

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        reading = execution.reading(logs, "loss")
        if reading is None or math.isfinite(sum(reading.values)):
            return
        last, losses = self.session.progress.step, reading.values
        position = next((i for i, loss in enumerate(losses) if not math.isfinite(loss)), None)
        if position is None:
            return
        problem = f"the loss is {losses[position]}"
        if len(losses) == execution.steps:
            error = DivergedError(last - execution.steps + position + 1, problem)
        else:
            error = DivergedError(last, f"{problem} in the {execution.steps} steps that end there")

        # The workers' losses have been combined, so all of them are here.
        self.session.after_hook(lambda: self.session.cluster.raise_together(error))
