"""Rows in a JSON Lines file."""

from __future__ import annotations

from ..callback import Sink
from ..core.executions import Logs
from ..core.periods import PeriodLike
from ..core.rows import Row
from ..storage import json_files
from ..storage.json_files import LineLog
from ..storage.run_directory import RunDirectory


class JsonLinesCallback(Sink):
    """Appends each row of a `fit` to metrics.jsonl, as one line of strict JSON."""

    _state_key = "JsonLinesCallback"
    warns_of_late_keys = True

    def __init__(self, log_period: PeriodLike, directory: RunDirectory) -> None:
        super().__init__(log_period)
        self._directory = directory

    def begin(self) -> None:
        self._log = LineLog(self._directory.metrics, self._directory.check_ownership)

    def write(self, rows: list[Row]) -> None:
        if self._view.training:
            self._log.add("".join([f"{json_files.dumps(row.as_dict())}\n" for row in rows]))

    def flush(self) -> None:
        self._log.flush()

    def after_epoch(self, logs: Logs) -> None:
        self._log.flush()

    def end(self, error: BaseException | None) -> None:
        self._log.flush()
