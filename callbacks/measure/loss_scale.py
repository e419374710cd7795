"""The loss scale."""

from __future__ import annotations

from ..callback import Callback
from ..compat import optimizers
from ..core.executions import Execution, Logs
from ..core.readings import Reading
from ..loop.view import Needs
from ..recording.taps import LOSS_SCALE


class LossScalingFactorLoggerCallback(Callback):
    """Logs `loss_scaling_factor`: the optimizer's loss scale after the step.

    Args:
        auto_loss_scaling: Whether the run scales its loss. If not, nothing is logged.
    """

    provides = (LOSS_SCALE,)
    provides_metrics = False

    def __init__(self, auto_loss_scaling: bool = True) -> None:
        super().__init__()
        self.auto_loss_scaling = auto_loss_scaling
        self._reads_optimizer = False

    def needs_of_loop(self, training: bool) -> Needs:
        return Needs(records=[LOSS_SCALE] if self.auto_loss_scaling else [])

    def can_wait(self, step: int) -> bool:
        return not self._reads_optimizer  # A scale that the steps do not record will have changed.

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if not self.auto_loss_scaling:
            return
        scales = self._view.meter.optimizer_column(LOSS_SCALE)
        self._reads_optimizer = False
        if scales is None:
            scale = optimizers.loss_scale(getattr(self.model, "optimizer", None))
            if scale is None:
                self._view.notices.warn(
                    LOSS_SCALE, f"{LOSS_SCALE} is not logged: the optimizer has no loss scale."
                )
                return
            scales, self._reads_optimizer = [optimizers.to_float(scale)], True
        execution.publish(logs, LOSS_SCALE, Reading(scales))
