"""Values of single steps."""

from __future__ import annotations

from typing import Sequence

from ..callback import Callback
from ..core.executions import Execution, Logs
from ..core.readings import Mean, Peak
from ..loop.view import Needs
from ..recording.optimizer_taps import GRADIENT_NORM, LEARNING_RATE


class StepValuesCallback(Callback):
    """Asks for each step's values to be recorded, and logs those that need them, such as maxima.

    | Key | Value |
    |---|---|
    | `loss_max` | The greatest loss of a step |
    | `grad_norm` | If asked for: the L2 norm of a step's gradients, unscaled and before clipping |
    | `grad_norm/<name>` | With several optimizers: that of each one's own gradients |
    """

    reads_model = provides_metrics = False

    def __init__(self, per_step: Sequence[str]) -> None:
        super().__init__()
        self._gradient_norm = GRADIENT_NORM in per_step
        self.provides = ("loss_max", GRADIENT_NORM) if self._gradient_norm else ("loss_max",)

    def needs_of_loop(self, training: bool) -> Needs:
        return Needs(records=[GRADIENT_NORM] if self._gradient_norm else [])

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        loss = execution.reading(logs, "loss")
        by_step = loss is not None and len(loss.values) == execution.steps
        execution.recorded = by_step or (loss is None and execution.samples is not None)
        if loss is not None and by_step:
            losses = [value for value in loss.per_step() if value is not None]
            if losses:
                execution.publish(logs, "loss_max", Peak(losses))
        if self._gradient_norm:
            self._publish_norm(execution, logs, GRADIENT_NORM)
            for key in [key for key in logs if key.startswith(f"{LEARNING_RATE}/")]:
                self._publish_norm(execution, logs, GRADIENT_NORM + key[len(LEARNING_RATE) :])

    def _publish_norm(self, execution: Execution, logs: Logs, key: str) -> None:
        meter = self._view.meter
        updates = meter.optimizer_updates(key)
        if updates is None and logs.get(LEARNING_RATE) is not None:  # It names the compiled one.
            updates = meter.optimizer_updates(GRADIENT_NORM)
        if updates is not None and any(updates[1]):
            execution.publish(logs, key, Mean(*updates))
