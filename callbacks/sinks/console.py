"""Rows as lines of text."""

from __future__ import annotations

import logging
from typing import Any

from ..core.messages import show
from ..core.periods import PeriodLike
from ..core.rows import Row
from .sink import Sink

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
        echo: Print the lines if logging has not been set up to show them.
        evaluation_prefix: What to put before the keys of a call to `evaluate`.
    """

    def __init__(
        self, log_period: PeriodLike, *, echo: bool = False, evaluation_prefix: str = ""
    ) -> None:
        super().__init__(log_period, evaluation_prefix=evaluation_prefix)
        self._echo = echo

    def write(self, rows: list[Row]) -> None:
        if not logger.isEnabledFor(logging.INFO) and (not self._echo or logger.level):
            return
        session = self.session
        under_bar = session.watch is not None and session.watch.draws_progress_bar
        for row in rows:
            values = row.values if row.epoch is None else {"epoch": row.epoch, **row.values}
            batch = row.step if session.training else session.evaluated_steps
            line = f"batch {batch}: " + ", ".join(_field(*item) for item in values.items())
            if self._echo:
                show(logger, line, under_bar)
            else:
                logger.info("%s", line)


def _field(key: str, value: Any) -> str:
    if isinstance(value, float):
        value = f"{value:.1f}" if key.endswith("throughput") and value >= 10 else f"{value:.6g}"
    return f"{key}: {value}{_UNITS.get(key, '')}"
