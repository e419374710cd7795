"""The mean of a queue's values."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.executions import Execution, Logs
from ..core.readings import Mean, Ratio
from .base import QueueCallback
from .queue import Queue, drain, is_read_in_tests


class OutFeedQueueCallback(QueueCallback):
    """Drains a queue after each execution and logs the mean of its values under `name`.

    The mean takes the place of any running mean that Keras logs under that name. If each step
    enqueues one entry, steps count by their samples. A dict's values go under `name/key`, and
    what validation inside `fit` enqueues goes under `val_name`.

    Args:
        queue: Anything with `enqueued` and `dequeue()`.
        name: The key.
    """

    _state_key = "OutFeedQueueCallback"
    on_progress_bar = True

    def __init__(self, queue: Queue, name: str) -> None:
        super().__init__(queue, name)
        self._means: dict[str, Ratio] = {}

    def begin(self) -> None:
        super().begin()
        self._means = {}

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self._drain(execution, logs, prefix="")

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        if is_read_in_tests(self.queue, self._view):
            self._drain(execution, logs, prefix="val_" if self._view.training else "")

    def after_validation(self, logs: Logs) -> None:
        for key in [key for key in self._means if key.startswith(f"val_{self.name}")]:
            logs[key] = self._means.pop(key).value

    def after_epoch(self, logs: Logs) -> None:
        logs.update({key: mean.value for key, mean in self._means.items()})
        self._means = {}

    def after_evaluation(self, logs: Logs) -> None:
        self.after_epoch(logs)

    def get_state(self) -> dict[str, list[float]]:
        # Validation that a stop has cut short will be run again from its start.
        means = self._means.items()
        return {key: [mean.total, mean.weight] for key, mean in means if key.startswith(self.name)}

    def set_state(self, state: dict[str, list[float]]) -> None:
        self._means = {key: Ratio(*pair) for key, pair in state.items()}

    def _drain(self, execution: Execution, logs: Logs, prefix: str) -> None:
        drained = drain(self.queue, self.name)
        if not drained and self.name in self._means:
            logs.pop(self.name, None)  # Keras's running mean must not mix with the queue's.
        for key, values in drained.items():
            reading = _mean(values, execution)
            execution.publish(logs, key, reading)
            mean = self._means.setdefault(prefix + key, Ratio())
            mean.add(sum(reading.values), sum(reading.weights))


def _mean(values: Any, execution: Execution) -> Mean:
    entries = np.atleast_1d(values).astype(np.float64)
    means = entries.reshape(len(entries), -1).mean(axis=1).tolist()
    samples = execution.samples or [1.0] * execution.steps
    if len(means) == execution.steps:
        return Mean.of(means, samples)
    # Which step an entry came from is not known, so each counts as one step of the usual size.
    per_entry = sum(samples) / len(samples)
    return Mean([sum(means) * per_entry], [len(means) * per_entry])
