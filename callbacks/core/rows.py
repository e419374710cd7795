"""Log rows: executions are gathered in a window, which is cut into a row each period."""

from __future__ import annotations

import bisect
from typing import Any, Mapping, NamedTuple

import numpy as np

from .executions import Execution, Logs
from .periods import Period, Trigger
from .progress import Progress
from .readings import Ratio

_LARGEST_ARRAY = 100

# What a row has in the run's logs, beside its values: its kind, and the time of its writing.
KIND, TIME = "kind", "unix_seconds"
# The kinds, beside `validation`. A resume takes a window that was cut short out of the log again.
TRAINING, EVALUATION, CUT_SHORT = "training", "evaluation", "cut_short"


class Window:
    """Gathers executions, or parts of them, into one row of values."""

    def __init__(self) -> None:
        self.steps = 0
        self._states: dict[str, Any] = {}

    def add(
        self, execution: Execution, logs: Logs, start: int = 0, stop: int | None = None
    ) -> None:
        """Add the execution's steps from `start` up to `stop`, for each key of its logs."""
        steps = execution.steps
        stop = steps if stop is None else stop
        if stop <= start:
            return
        self.steps += stop - start
        states, readings = self._states, execution.readings
        for key, value in logs.items():
            reading = readings.get(key)
            if reading is not None and value is reading.logged:
                states[key] = reading.merge(states.get(key), start, stop, steps)
            else:
                states[key] = value

    def get_state(self) -> dict[str, Any]:
        """Return the numbers gathered so far."""
        states = self._states.items()
        return {
            "steps": self.steps,
            "values": {
                key: [state.total, state.weight] if isinstance(state, Ratio) else state
                for key, state in states
                if isinstance(state, (Ratio, int, float))
            },
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.steps = state["steps"]
        values = state["values"].items()
        self._states = {key: Ratio(*v) if isinstance(v, list) else v for key, v in values}

    def take(self) -> Logs:
        """Return the row, without the keys that have no value, and start afresh."""
        row = {}
        for key, state in self._states.items():
            value = state.value if isinstance(state, Ratio) else state
            if value is not None:
                row[key] = value
        self.steps = 0
        self._states = {}
        return row


class Row(NamedTuple):
    """One window of training, or one validation or evaluation, as a `Sink` is given it.

    Attributes:
        step: The window's last step; None for a checkpoint whose step is unknown.
        epoch: The same in epochs; None while the length of an epoch is unknown.
        values: The logged keys. Sinks share a row, so none may change it.
        training: Whether it is a window of training.
    """

    step: int | None
    epoch: float | None
    values: Logs
    training: bool

    def as_dict(self) -> Logs:
        """Return `step`, `epoch` and the values, as a line of metrics.jsonl has them."""
        return {"step": self.step, "epoch": self.epoch, **self.values}


class RowCutter:
    """Gives a row each time a period comes due.

    Attributes:
        rows: What the latest call to `add` or `flush` gave.
    """

    def __init__(self, period: Period, progress: Progress) -> None:
        self.trigger = Trigger(period)
        self.window = Window()
        self.rows: list[Row] = []
        self._progress = progress

    def add(self, execution: Execution, logs: Logs) -> None:
        self.rows = []
        if not self.trigger.period:
            return
        last = self._progress.step
        due = self.trigger.reached(self._progress)
        before, start = last - execution.steps, 0
        if due and not execution.recorded:
            ends = execution.ends
            due = [before + ends[bisect.bisect_left(ends, step - before)] for step in due]
        for step in due:
            if step - before > start:
                self.window.add(execution, logs, start, step - before)
                self.rows.append(self._take(step))
                start = step - before
        self.window.add(execution, logs, start)

    def flush(self, only_if_due: bool = False) -> None:
        due = not only_if_due or self.trigger.reached(self._progress)
        self.rows = [self._take(self._progress.step)] if due and self.window.steps else []

    def _take(self, step: int) -> Row:
        return Row(step, self._progress.epoch_at(step), writable(self.window.take()), training=True)


def writable(logs: Logs) -> Logs:
    """Return the values as Python's own types, without the position or any large array."""
    values = {}
    for key, value in logs.items():
        if type(value) is not float:
            value = _from_array(value)
        if value is not None and key != "step" and key != "epoch":
            values[key] = value
    return values


def _from_array(value: Any) -> Any:
    if not hasattr(value, "shape"):
        return value
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return array.tolist() if array.size <= _LARGEST_ARRAY else None
