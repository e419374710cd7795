"""The checkpoints of a run directory."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

from ..core.errors import DivergedError
from ..core.executions import Logs
from ..core.files import sync
from ..core.periods import Period
from ..core.run_directory import RunDirectory
from .callback import CheckpointCallback
from .snapshots import NonFiniteStateError


class RunCheckpointCallback(CheckpointCallback):
    """Saves the last step too, and ends the run on weights that are not finite.

    The chief alone writes. The other workers keep count of what it saves.

    Attributes:
        on_written: Called, on the background thread, with each new file and its metadata.
    """

    def __init__(self, period: Period, directory: RunDirectory) -> None:
        super().__init__(period, 0, directory.checkpoints)
        self.on_written: list[Callable[[Path, Logs], None]] = []
        self._directory = directory
        self._fits = 0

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
        super().begin()
        self._fits += self.session.training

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
        if self.session.cluster.size == 1:  # Otherwise all must hear of it, when they next agree.
            super()._poll()

    def _wants_final(self) -> bool:
        return True

    def _more_metadata(self) -> dict[str, Any]:
        self.session.flush_logs()
        sizes = self._directory.log_sizes()
        return {"run_id": self._directory.run_id, "fit": self._fits, "log_sizes": sizes}

    def _writing(self, write: Callable[[], None], path: Path, metadata: Logs) -> None:
        # The checkpoint says how long the logs were, so they must reach the disk before it does.
        for log in (self._directory.metrics, self._directory.steps):
            sync(log)
        try:
            write()
        except NonFiniteStateError as error:
            raise DivergedError(metadata["step"], f"{error} is not finite") from None
        for listener in self.on_written if metadata["resumable"] else ():
            listener(path, metadata)
