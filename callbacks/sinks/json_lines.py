"""Rows in a JSON Lines file."""

from __future__ import annotations

import time
from typing import Collection

from ..callback import Sink, is_cut_short
from ..core.datasets import VALIDATION
from ..core.executions import Logs
from ..core.periods import PeriodLike
from ..core.rows import CUT_SHORT, EVALUATION, KIND, TIME, TRAINING, Row
from ..storage import json_files
from ..storage.json_files import LineLog, append_text
from ..storage.run_directory import RunDirectory
from .media_files import kept


class JsonLinesCallback(Sink):
    """Appends each row of a `fit` to metrics.jsonl, as one line of strict JSON.

    The row of a call to `evaluate` goes to evaluations.jsonl, unless a sweep records that call.

    Args:
        log_period: Steps in a window, or a period such as `"1ep"`.
        directory: The run.
        dashboards: The names of the dashboards that follow the logs.
    """

    _state_key = "JsonLinesCallback"
    warns_of_late_keys = True
    evaluation_prefix = "val_"

    def __init__(
        self, log_period: PeriodLike, directory: RunDirectory, dashboards: Collection[str] = ()
    ) -> None:
        super().__init__(log_period)
        self._directory, self._dashboards = directory, dashboards

    def begin(self) -> None:
        self._log = LineLog(self._directory.metrics, self._directory.check_ownership)

    def write(self, rows: list[Row]) -> None:
        view, directory = self._view, self._directory
        if view.training:
            window = CUT_SHORT if is_cut_short(self) else TRAINING
            lines = [self._line(row, window if row.training else VALIDATION) for row in rows]
            self._log.add("".join(lines))
            return
        is_wanted = "{id}" not in directory.name and (self._dashboards or directory.holds_run)
        if is_wanted and view.evaluated.checkpoint is None:
            self._add_evaluations(rows)

    def _add_evaluations(self, rows: list[Row]) -> None:
        path = self._directory.evaluations
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            append_text(path, "".join(self._line(row, EVALUATION) for row in rows), mend=True)
        except OSError as error:
            self._view.notices.warn("evaluations", f"this evaluation is not recorded: {error}")

    def _line(self, row: Row, kind: str) -> str:
        fields = {"step": row.step, "epoch": row.epoch, KIND: kind, TIME: time.time(), **row.values}
        for key, value in row.values.items():
            if not isinstance(value, (float, int, str)):
                fields[key] = kept(value, self._directory, "wandb" in self._dashboards)
        return f"{json_files.dumps(fields)}\n"

    def flush(self) -> None:
        self._log.flush()

    def after_epoch(self, logs: Logs) -> None:
        self._log.flush()

    def end(self, error: BaseException | None) -> None:
        self._log.flush()
