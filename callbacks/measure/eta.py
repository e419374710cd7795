"""How long the rest of the run will take."""

from __future__ import annotations

import time
from typing import Any, Collection

from ..callback import Callback
from ..core.executions import Execution, Logs
from ..core.readings import Ratio, Reading

# Speed drifts, so steps from longer ago than this count for less and less.
_MEMORY_SECONDS = 120.0


class EtaCallback(Callback):
    """Logs `eta_seconds` to the end of the last epoch, once the length of an epoch is known.

    It counts whatever happens between epochs, once that has been seen, and validation for the
    epochs that `validation_freq` gives one. Validations inside an epoch count once two have been
    seen. Compiling and profiling are left out, since they will not come again.
    """

    provides = ("eta_seconds",)
    reads_model = provides_metrics = False

    def __init__(self) -> None:
        super().__init__()
        self._step, self._inside_epochs = Ratio(), Ratio()
        # The latest time between two epochs, by whether it held a validation.
        self._between_epochs: dict[bool, float] = {}
        self._last_ended: float | None = None
        self._validation: _Validation | None = None
        self._validated_at: int | None = None
        self._frequency: Any = 1
        self._after_epochs = 0.0

    def begin(self) -> None:
        self._step, self._inside_epochs, self._between_epochs = Ratio(), Ratio(), {}
        self._last_ended = self._validation = self._validated_at = None
        self._after_epochs = 0.0
        self._frequency = self._view.validation_freq

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        view, now = self._view, time.perf_counter()
        done = view.meter.steps_in_epoch
        if done == execution.steps and self._last_ended is not None and not execution.profiled:
            self._note_time_between_epochs(self._last_ended, now - execution.seconds)
        self._last_ended = None if execution.profiled else now
        if execution.is_steady:
            self._step.add(execution.seconds, execution.steps)
        if self._step.total > _MEMORY_SECONDS:
            self._step = Ratio(self._step.total / 2, self._step.weight / 2)
        per_step, length = self._step.value, view.progress.epoch_length
        epochs = (self.params or {}).get("epochs")
        if per_step is None or length is None or epochs is None:
            return
        epochs_left = epochs - view.keras_epoch
        per_step += self._inside_epochs.value or 0.0
        eta = max(epochs_left * length - done, 0) * per_step + self._after_epochs
        execution.publish(logs, "eta_seconds", Reading([eta]))

    def before_validation(self) -> None:
        self._validation = _Validation()

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        if self._validation is not None:
            self._validation.add(execution)

    def after_validation(self, logs: Logs) -> None:
        validation, self._validation = self._validation, None
        step = self._view.progress.step
        # The first may come at once after a resume, and so does not show how often they come.
        if validation is not None and self._validated_at is not None:
            seconds = time.perf_counter() - validation.began - validation.compile_seconds
            self._inside_epochs.add(seconds, step - self._validated_at)
        self._validated_at = step

    def _note_time_between_epochs(self, start: float, end: float) -> None:
        view, between = self._view, self._between_epochs
        validation, self._validation = self._validation, None
        if validation is not None and validation.has_compiled:
            # Before it began, Keras built its metrics and its iterator, which also happens once.
            start = validation.began + validation.compile_seconds
        between[validation is not None] = max(end - start, 0.0)
        ended, epochs = view.keras_epoch, (self.params or {}).get("epochs") or 0
        if isinstance(self._frequency, Collection):
            validations = len({epoch for epoch in self._frequency if ended < epoch <= epochs})
        else:
            every = max(self._frequency, 1)
            validations = epochs // every - ended // every
        plain = between.get(False, 0.0)
        others = epochs - ended - validations
        self._after_epochs = validations * between.get(True, plain) + others * plain


class _Validation:
    """The times of one validation."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self._compiling, self._steady = Ratio(), Ratio()

    @property
    def has_compiled(self) -> bool:
        return self._compiling.weight > 0

    @property
    def compile_seconds(self) -> float:
        """What the executions that compiled took, beyond as many steps of the others."""
        steps = self._compiling.weight * (self._steady.value or 0.0)
        return max(self._compiling.total - steps, 0.0)

    def add(self, execution: Execution) -> None:
        part = self._compiling if execution.compiled else self._steady
        part.add(execution.seconds, execution.steps)
