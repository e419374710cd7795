"""Rows as lines of text."""

from __future__ import annotations

import logging
from typing import Any

from ..base import Sink
from ..core.messages import show
from ..core.rows import Row

logger = logging.getLogger("logging_callback")

_UNITS = {
    "throughput": " samples/sec",
    "val_throughput": " samples/sec",
    "Compilation Time": " sec",
}


class LoggingCallback(Sink):
    """Logs each row as a line, at level INFO, to the logger `logging_callback`.

        batch 200: epoch: 1.5, loss: 0.421875, throughput: 812.4 samples/sec

    The number is the step or, in a call to `evaluate`, the batches evaluated.

    Args:
        log_period: Steps in a window, or a period such as `"1ep"` or `"30s"`.
    """

    def write(self, rows: list[Row]) -> None:
        if logger.isEnabledFor(logging.INFO):
            for row in rows:
                logger.info("%s", self._line(row))

    def _line(self, row: Row) -> str:
        values = row.values if row.epoch is None else {"epoch": row.epoch, **row.values}
        batch = row.step if self.session.training else self.session.evaluated_steps
        return f"batch {batch}: " + ", ".join(_field(*item) for item in values.items())


class RunLoggingCallback(LoggingCallback):
    """Prints the lines if logging has not been set up to show them."""

    evaluation_prefix = "val_"

    def write(self, rows: list[Row]) -> None:
        if logger.level <= logging.INFO:
            watch = self.session.watch
            for row in rows:
                show(logger, self._line(row), watch is not None and watch.draws_progress_bar)


def _field(key: str, value: Any) -> str:
    if isinstance(value, float):
        value = f"{value:.1f}" if key.endswith("throughput") and value >= 10 else f"{value:.6g}"
    return f"{key}: {value}{_UNITS.get(key, '')}"
