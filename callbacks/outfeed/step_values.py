"""Values of single steps."""

from __future__ import annotations

from typing import Sequence

from ..core.executions import Execution, Logs
from ..core.readings import Mean, Peak
from ..runtime.callback import Callback
from ..runtime.taps import GRADIENT_NORM


class StepValuesCallback(Callback):
    """Has windows cut at exact steps, and logs what only single steps can tell.

    | Key | Value |
    |---|---|
    | `loss_max` | The greatest loss of a step |
    | `grad_norm` | If asked for: the L2 norm of a step's gradients, unscaled and before clipping |
    """

    def __init__(self, per_step: Sequence[str]) -> None:
        super().__init__()
        self._gradient_norm = GRADIENT_NORM in per_step
        self.provides = ("loss_max", GRADIENT_NORM) if self._gradient_norm else ("loss_max",)

    def begin(self) -> None:
        if self._gradient_norm:
            self.session.train_meter.extras.add(GRADIENT_NORM)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        loss = execution.reading(logs, "loss")
        by_step = loss is not None and len(loss.values) == execution.steps
        execution.recorded = by_step or (loss is None and execution.samples is not None)
        if loss is not None and by_step:
            losses = [value for value in loss.per_step() if value is not None]
            if losses:
                execution.publish(logs, "loss_max", Peak(losses))
        if self._gradient_norm:
            norms = self.session.train_meter.optimizer_column(GRADIENT_NORM)
            if norms is not None:
                execution.publish(logs, GRADIENT_NORM, Mean(norms, [1.0] * len(norms)))
