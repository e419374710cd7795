"""Rows as TensorBoard scalars."""

from __future__ import annotations

import importlib.util
import time
from typing import Any

from ..callback import Sink
from ..core.installation import needs_extra
from ..core.periods import PeriodLike
from ..core.rows import Row
from ..storage.run_directory import RunDirectory

_SECONDS_BETWEEN_FLUSHES = 5


class TensorBoardCallback(Sink):
    """Writes the numbers of each row as scalars at the row's step, under the same keys."""

    _state_key = "TensorBoardCallback"
    evaluation_prefix = "val_"

    def __init__(self, log_period: PeriodLike, directory: RunDirectory) -> None:
        super().__init__(log_period)
        if importlib.util.find_spec("tensorboard") is None:
            raise needs_extra("tensorboard: true", "tensorboard")
        self._directory = directory
        self._writer: Any = None
        self._started_at: int | None = None

    def before_training(self) -> None:
        self._started_at = self._view.progress.step

    def write(self, rows: list[Row]) -> None:
        # TensorBoard's own writer works on every back end, unlike `tf.summary`.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if self._writer is None:
            self._directory.check_ownership()
            folder = str(self._directory.tensorboard)
            self._writer = EventFileWriter(folder, flush_secs=_SECONDS_BETWEEN_FLUSHES)
        if self._started_at is not None:
            # TensorBoard forgets what an earlier process wrote from this step on.
            restart = SessionLog(status=SessionLog.START)
            self._writer.add_event(Event(step=self._started_at + 1, session_log=restart))
            self._started_at = None
        for row in rows:
            step = round(row.epoch or 0) if row.step is None else row.step
            event = Event(wall_time=time.time(), step=step)
            for key, value in {"epoch": row.epoch, **row.values}.items():
                if isinstance(value, (int, float)):
                    event.summary.value.add(tag=key, simple_value=value)
            self._writer.add_event(event)

    def pass_on(self, rows: list[Row]) -> None:
        self.write(rows)
        self._close()

    def end(self, error: BaseException | None) -> None:
        self._close()

    def _close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
