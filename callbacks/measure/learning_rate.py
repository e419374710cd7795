"""The learning rate."""

from __future__ import annotations

from ..core.executions import Execution, Logs
from ..core.readings import Reading
from ..runtime import optimizers
from ..runtime.callback import Callback
from ..runtime.taps import LEARNING_RATE


class LRLoggerCallback(Callback):
    """Logs the learning rate that the last update used. It also enters `History`.

    It follows schedules, wrapped optimizers and callbacks such as `ReduceLROnPlateau`. A step that
    makes no update, because gradients accumulate or have overflowed, repeats the rate before it.

    Args:
        name: The key.
    """

    on_progress_bar = True

    def __init__(self, name: str = "lr") -> None:
        super().__init__()
        self.name = name
        self.provides = (name,)
        self._rate: float | None = None
        self._rate_before: float | None = None

    def begin(self) -> None:
        self._rate = None

    def before_training(self) -> None:
        self._rate_before = optimizers.last_learning_rate(self._optimizer)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        meter = self.session.train_meter
        totals = meter.optimizer_column(LEARNING_RATE, "total")
        updates = meter.optimizer_column(LEARNING_RATE, "count")
        rate = self._rate_before if self._rate is None else self._rate
        if totals is not None and updates is not None and rate is not None:
            rates = []
            for total, count in zip(totals, updates):
                rate = total / count if count else rate
                rates.append(rate)
        else:
            # A model that trains with optimizers of its own never uses the compiled one.
            used = self._rate is not None or optimizers.has_been_used(self._optimizer)
            rate = optimizers.last_learning_rate(self._optimizer) if used else None
            if rate is None:
                return
            rates = [rate]
        self._rate = rate
        execution.publish(logs, self.name, Reading(rates))

    def after_epoch(self, logs: Logs) -> None:
        if self._rate is not None:
            logs[self.name] = self._rate

    def get_state(self) -> float | None:
        return self._rate

    def set_state(self, state: float | None) -> None:
        self._rate = state

    @property
    def _optimizer(self) -> object:
        return getattr(self.model, "optimizer", None)
