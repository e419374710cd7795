"""How long the rest of the run will take."""

from __future__ import annotations

import time
from typing import Any, Collection

from ..base import Callback
from ..core.executions import Execution, Logs
from ..core.readings import Ratio, Reading

# Speed drifts, so steps from longer ago than this count for less and less.
_MEMORY_SECONDS = 120.0


class EtaCallback(Callback):
    """Logs `eta_seconds` to the end of the last epoch, once the length of an epoch is known.

    It counts whatever happens between epochs, once that has been seen, and validation for the
    epochs that `validation_freq` gives one.
    """

    provides = ("eta_seconds",)

    def __init__(self) -> None:
        super().__init__()
        self._step = Ratio()
        # The latest time between two epochs, by whether it held a validation.
        self._between_epochs: dict[bool, float] = {}
        self._last_ended: float | None = None
        self._steps_tested = 0
        self._frequency: Any = 1
        self._after_epochs = 0.0

    def begin(self) -> None:
        self._step, self._between_epochs, self._last_ended = Ratio(), {}, None
        self._steps_tested, self._after_epochs = 0, 0.0
        self._frequency = self.session.call.variables.get("validation_freq", 1)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        session, now = self.session, time.perf_counter()
        done = session.train_meter.steps_in_epoch
        if done == execution.steps and self._last_ended is not None:
            self._note_time_between_epochs(max(now - self._last_ended - execution.seconds, 0.0))
        self._last_ended = now
        if not execution.compiled:
            self._step.add(execution.seconds, execution.steps)
        if self._step.total > _MEMORY_SECONDS:
            self._step = Ratio(self._step.total / 2, self._step.weight / 2)
        per_step, length = self._step.value, session.progress.epoch_length
        epochs = (self.params or {}).get("epochs")
        if per_step is None or length is None or epochs is None:
            return
        epochs_left = epochs - session.keras_epoch
        eta = max(epochs_left * length - done, 0) * per_step + self._after_epochs
        execution.publish(logs, "eta_seconds", Reading([eta]))

    def _note_time_between_epochs(self, seconds: float) -> None:
        session, between = self.session, self._between_epochs
        between[session.steps_tested > self._steps_tested] = seconds
        self._steps_tested = session.steps_tested
        ended, epochs = session.keras_epoch, (self.params or {}).get("epochs") or 0
        if isinstance(self._frequency, Collection):
            validations = len({epoch for epoch in self._frequency if ended < epoch <= epochs})
        else:
            every = max(self._frequency, 1)
            validations = epochs // every - ended // every
        plain = between.get(False, 0.0)
        others = epochs - ended - validations
        self._after_epochs = validations * between.get(True, plain) + others * plain
