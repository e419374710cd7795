"""The steps since the last log row."""

from __future__ import annotations

from typing import Any, Mapping

from .executions import Execution, Logs
from .readings import Ratio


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
