"""Rows as lines for scripts to parse, in the form that Graphcore's benchmark files expect."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from ..callback import Sink
from ..core.messages import console
from ..core.rows import Row

_COMPILATION = "Compilation Time"
_UNITS_BY_ENDING = {"throughput": " samples/sec", "%CPU memory": " %", _COMPILATION: " sec"}
# Graphcore's applications log percentages under these keys.
_PERCENTAGES = ("training_accuracy", "validation_accuracy")


class LoggingCallback(Sink):
    """Logs each row as a line, at level INFO, to the logger `logging_callback`.

        batch 200: epoch: 1.5, loss: 0.421875, accuracy: 0.875, throughput: 812.4 samples/sec

    The number is the step or, in a call to `evaluate`, the batches evaluated. No value is scaled.
    `training_accuracy` and `validation_accuracy` are followed by `%`, as Graphcore's patterns need,
    so log percentages under those two keys.

    Args:
        log_period: Steps in a window, or a period such as `"1ep"` or `"30s"`.
    """

    _state_key = "LoggingCallback"
    _has_begun = False

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun, period = True, self.log_period
            is_steps = isinstance(period, (int, float))
            console.info("logging every %s", f"{period:.15g} micro batches" if is_steps else period)

    def write(self, rows: list[Row]) -> None:
        if console.isEnabledFor(logging.INFO):
            for row in rows:
                if _COMPILATION in row.values:
                    console.info("%s %.3f s", _COMPILATION, row.values[_COMPILATION])
                console.info("%s", self._line(row))

    def _line(self, row: Row) -> str:
        values = row.values if row.epoch is None else {"epoch": row.epoch, **row.values}
        batch = row.step if self._view.training else self._view.meter.steps_reported
        return f"batch {batch}: " + ", ".join(_field(*item) for item in values.items())


def _field(key: str, value: Any) -> str:
    if isinstance(value, float) and key.endswith("loss"):  # A point, and never an exponent.
        value = np.format_float_positional(float(f"{value:.6g}"), trim="0")
    elif isinstance(value, float):
        value = f"{value:.1f}" if key.endswith("throughput") and value >= 10 else f"{value:.6g}"
    unit = next((unit for ending, unit in _UNITS_BY_ENDING.items() if key.endswith(ending)), "")
    return f"{key}: {value}{' %' if key in _PERCENTAGES else unit}"
