"""The loss scale."""

from __future__ import annotations

from ..base import Callback
from ..compat import optimizers
from ..core.executions import Execution, Logs
from ..core.readings import Reading
from ..recording.taps import LOSS_SCALE


class LossScalingFactorLoggerCallback(Callback):
    """Logs `loss_scaling_factor`: the optimizer's loss scale after the step.

    Args:
        auto_loss_scaling: Whether the run scales its loss. If not, nothing is logged.
    """

    provides = (LOSS_SCALE,)

    def __init__(self, auto_loss_scaling: bool = True) -> None:
        super().__init__()
        self.auto_loss_scaling = auto_loss_scaling
        self._reads_optimizer = False

    def begin(self) -> None:
        if self.auto_loss_scaling:
            self.session.train_meter.extras.add(LOSS_SCALE)

    def can_wait(self, step: int) -> bool:
        return not self._reads_optimizer  # A scale that the steps do not record will have changed.

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if not self.auto_loss_scaling:
            return
        scales = self.session.train_meter.optimizer_column(LOSS_SCALE)
        self._reads_optimizer = False
        if scales is None:
            scale = optimizers.loss_scale(getattr(self.model, "optimizer", None))
            if scale is None:
                self.session.notices.warn(
                    LOSS_SCALE, f"{LOSS_SCALE} is not logged: the optimizer has no loss scale."
                )
                return
            scales, self._reads_optimizer = [optimizers.to_float(scale)], True
        execution.publish(logs, LOSS_SCALE, Reading(scales))
