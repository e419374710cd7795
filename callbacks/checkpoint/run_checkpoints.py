"""The checkpoints of a run directory."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

from ..core.errors import DivergedError
from ..core.executions import Execution, Logs
from ..core.periods import Period
from ..core.progress import Position
from ..session.data_position import DataPosition
from ..session.session import Session
from ..storage.files import sync
from ..storage.run_directory import RunDirectory
from .callback import CheckpointCallback
from .callback_states import HistoryLog
from .snapshots import NonFiniteStateError


class RunCheckpointCallback(CheckpointCallback):
    """Saves a run's checkpoints, the last step included, and raises if a weight is not finite.

    The chief alone writes. The other workers keep count of what it saves.

    Attributes:
        on_written: Called, on the background thread, with each new file and its metadata.
        data: Where the present call to `fit` stands in its data.
        history: Where that call's `History` is kept.
        saves_every_epoch: Whether that call also saves at each epoch's end.
    """

    data: DataPosition
    history: HistoryLog

    def __init__(self, period: Period, directory: RunDirectory) -> None:
        super().__init__(period, 0, directory.checkpoints)
        self.on_written: list[Callable[[Path, Logs], None]] = []
        self._directory = directory
        self._followed: Session | None = None
        self.saves_every_epoch = False

    @property
    def saved_step(self) -> int | None:
        """The step of the latest checkpoint, which may still be on its way to the disk."""
        return None if self._saved is None else self._saved_step

    def save_now(self) -> None:
        """Save the present step unless it is saved already, and wait for the file."""
        if self._saved_step not in (None, self.session.progress.step):
            self._save()
        self._writer.wait()

    def wait(self) -> None:
        """Wait until the checkpoint that is being written, if any, is whole."""
        self._writer.wait()

    def begin(self) -> None:
        self.checkpoint_dir = self._directory.checkpoints
        super().begin()
        if self.session.training:
            self.follow(self.session)

    def follow(self, session: Session) -> None:
        """Start tracking a call's place in its data, unless that has been started already."""
        if session is not self._followed:
            self._followed, self.saves_every_epoch = session, False
            self.history = HistoryLog(self._directory, session.fit_number)
            data = self.data = DataPosition(session)
            session.at_close(lambda error: data.close())

    def resumed_from(self, path: Path, position: Position) -> None:
        """Note the checkpoint that was restored.

        If the epoch turns out to have no steps left, its end then takes that file's place.
        """
        if not position.closed:
            self._saved = path, position

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self.data.after_execution()
        super().after_execution(execution, logs)

    def after_epoch(self, logs: Logs) -> None:
        self.data.after_epoch()
        super().after_epoch(logs)

    def end(self, error: BaseException | None) -> None:
        if error is None and self._saved_step not in (None, self.session.progress.step):
            self.is_due = True  # A loop written by hand need not end with an epoch.
        end = super().end
        if error is None and self.session.training:
            self.session.cluster.from_chief(lambda: end(None))
        else:
            end(error)

    def check_writer(self) -> None:
        """Raise the error of a write that has ended, or that the next save would wait for."""
        self._writer.wait() if self.is_due else self._writer.poll()

    def _writes(self) -> bool:
        return self.session.cluster.is_chief

    def _poll(self) -> None:
        if self.session.cluster.size == 1:  # Otherwise all workers raise it when they next agree.
            super()._poll()

    def _wants_epoch_end(self) -> bool:
        return self.session.is_ending or self.saves_every_epoch

    def _more_metadata(self, position: Position) -> dict[str, Any]:
        self._directory.check_ownership()
        self.session.flush_logs()
        self.history.save(self.session.callbacks, self.session.progress.step)
        self.data.undo_validation()
        return {
            "run_id": self._directory.run_id,
            "fit": self.session.fit_number,
            "log_sizes": self._directory.log_sizes(),
            "data": self.data.get_state(position.closed),
        }

    def _writing(self, write: Callable[[], None], path: Path, metadata: Logs) -> None:
        # The checkpoint says how long the logs were, so they must reach the disk before it does.
        for log in self._directory.logs:
            sync(log)
        self._directory.check_ownership()
        try:
            write()
        except NonFiniteStateError as error:
            raise DivergedError(metadata["step"], f"{error} is not finite") from None
        for listener in self.on_written if metadata["resumable"] else ():
            listener(path, metadata)
