"""Rows in a JSON Lines file."""

from __future__ import annotations

from pathlib import Path

from ..core import strict_json
from ..core.executions import Logs
from ..core.files import LineLog
from ..core.periods import PeriodLike
from ..core.rows import Row
from .sink import Sink


class JsonLinesCallback(Sink):
    """Appends each row of a `fit` to a file, as one line of strict JSON."""

    def __init__(self, log_period: PeriodLike, path: Path) -> None:
        super().__init__(log_period)
        self._log = LineLog(path)

    def write(self, rows: list[Row]) -> None:
        if self.session.training:
            self._log.add("".join([f"{strict_json.dumps(row.as_dict())}\n" for row in rows]))

    def flush(self) -> None:
        self._log.flush()

    def after_epoch(self, logs: Logs) -> None:
        super().after_epoch(logs)
        self._log.flush()

    def end(self, error: BaseException | None) -> None:
        super().end(error)
        self._log.flush()
