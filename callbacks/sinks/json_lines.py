"""Rows in a JSON Lines file."""

from __future__ import annotations

from ..base import Sink
from ..core.executions import Execution, Logs
from ..core.periods import PeriodLike
from ..core.rows import Row
from ..storage import json_files
from ..storage.json_files import LineLog
from ..storage.run_directory import RunDirectory

# The packages whose callbacks add no key after the sinks.
_KNOWN = (__name__.rsplit(".", 3)[0] + ".", "keras.")


class JsonLinesCallback(Sink):
    """Appends each row of a `fit` to metrics.jsonl, as one line of strict JSON."""

    _state_key = "JsonLinesCallback"

    def __init__(self, log_period: PeriodLike, directory: RunDirectory) -> None:
        super().__init__(log_period)
        self._directory = directory

    def begin(self) -> None:
        super().begin()
        self._log = LineLog(self._directory.metrics, self._directory.check_ownership)
        callbacks = self.session.callbacks
        after = callbacks[next(at for at, each in enumerate(callbacks) if each is self) :]
        self._looks_for_late_keys = any(
            not type(each).__module__.startswith(_KNOWN) or type(each).__name__ == "LambdaCallback"
            for each in after
        )

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        super().after_execution(execution, logs)
        if self._looks_for_late_keys:
            in_time = set(logs)
            self.session.after_hook(lambda: self._warn_of(logs.keys() - in_time))

    def _warn_of(self, late_keys: set[str]) -> None:
        if late_keys:
            self._looks_for_late_keys = False
            self.session.notices.warn(
                "late",
                f"{min(late_keys)!r} is added to the logs after the sinks, so no row has it. Pass "
                "its callback to from_hyperparams in `extra`.",
            )

    def write(self, rows: list[Row]) -> None:
        if self.session.training:
            self._log.add("".join([f"{json_files.dumps(row.as_dict())}\n" for row in rows]))

    def flush(self) -> None:
        self._log.flush()

    def after_epoch(self, logs: Logs) -> None:
        super().after_epoch(logs)
        self._log.flush()

    def end(self, error: BaseException | None) -> None:
        super().end(error)
        self._log.flush()
