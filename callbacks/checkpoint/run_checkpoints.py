"""The checkpoints of a run directory."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, Callable

from ..backends import variables
from ..compat.random_state import global_states
from ..compat.version import BACKEND
from ..core.errors import BadInputError, DivergedError
from ..core.executions import Execution, Logs
from ..core.periods import Period
from ..core.progress import Position
from ..session.data_position import DataPosition
from ..session.session import Session
from ..storage.checksums import FOLDER_SUFFIX
from ..storage.files import sync
from ..storage.run_directory import FOLDER_FORMAT_VERSION, RunDirectory
from .callback import CheckpointCallback
from .callback_states import HistoryLog, callback_states
from .restoring import require_orbax
from .rolling import RollingCheckpoint
from .snapshots import NonFiniteStateError, Snapshots, refuse_if_too_large
from .worker_states import gathered, own_variables

_SECONDS_BETWEEN_LOOKS = 0.1


class RunCheckpointCallback(CheckpointCallback):
    """Saves a run's checkpoints, the last step included, and raises if a weight is not finite.

    The chief alone writes, except for the shards of the format "orbax". Workers that have state of
    their own send it to the chief. Others only keep count of what it saves.

    Attributes:
        on_written: Called, on the background thread, with each new file and its metadata. The
            rolling checkpoint is left out.
        rolling: What says when a rolling checkpoint is due, and deletes the one before it.
        data: Where the present call to `fit` stands in its data.
        history: Where that call's `History` is kept.
        saves_every_epoch: Whether that call also saves at each epoch's end.
    """

    data: DataPosition
    history: HistoryLog

    def __init__(
        self,
        period: Period,
        directory: RunDirectory,
        format: str,
        rolling: RollingCheckpoint,
    ) -> None:
        super().__init__(period, 0, directory.checkpoints)
        self.rolling = rolling
        if format == "orbax":
            require_orbax()
            self._suffix = FOLDER_SUFFIX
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
        self.wait()

    def save_again(self) -> None:
        """Replace the checkpoint from which the run has just resumed, now that it has a score."""
        if self._saved is not None:
            self._saved = self._saved[0], Position()
            self._save()

    def wait(self) -> None:
        """Wait until the checkpoint that is being written, if any, is whole."""
        self._writer.wait()
        self._announce()

    def begin(self) -> None:
        self.checkpoint_dir = self._directory.checkpoints
        super().begin()
        if self.session.training:
            self.follow(self.session)

    def before_training(self) -> None:
        super().before_training()
        self.rolling.start(adopts=self._writes())
        if self._suffix == FOLDER_SUFFIX:
            self._refuse_separate_disks()
        if self._suffix == FOLDER_SUFFIX and self._writes():  # Older versions now refuse the run.
            self._directory.update_summary(format_version=FOLDER_FORMAT_VERSION)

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

    def can_wait(self, step: int) -> bool:
        return not self.rolling.is_due and super().can_wait(step)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self.data.after_execution()
        if self.data.why_unsupported is None:  # Else no resume could begin inside the epoch.
            self.rolling.after_execution()
        super().after_execution(execution, logs)

    def after_epoch(self, logs: Logs) -> None:
        self.data.after_epoch()
        super().after_epoch(logs)

    def end(self, error: BaseException | None) -> None:
        if error is None and self._saved_step not in (None, self.session.progress.step):
            self.is_due = True  # A loop written by hand need not end with an epoch.
        end, cluster = super().end, self.session.cluster
        if error is None and self.session.training:
            cluster.on_all(lambda: end(None))
            if cluster.has_own_state:  # The chief's wait for its last upload must then be short.
                self._wait_while(self._directory.is_uploading)
        else:
            self.is_due &= not cluster.has_own_state  # The others would not come.
            end(error)

    def check_writer(self) -> None:
        """Raise the error of a write that has ended, or that the next save would wait for."""
        self._writer.wait() if self.is_due or self.rolling.is_due else self._writer.poll()
        self._announce()

    def _refuse_separate_disks(self) -> None:
        cluster, own = self.session.cluster, str(self._directory.path)
        if cluster.sum([own != cluster.broadcast(own)])[0]:
            cluster.raise_together(
                BadInputError(
                    "With the format 'orbax', all workers write to one working folder. Set "
                    "FITRIG_WORK_DIR to a folder on a file system that they share."
                )
            )

    def _writes(self) -> bool:
        return self.session.cluster.is_chief

    def _takes_part(self) -> bool:
        return self._writes() or self.session.cluster.has_own_state

    def _new_snapshots(self) -> Any:
        if self._suffix != FOLDER_SUFFIX:
            return Snapshots(self._writes())
        from .orbax_format import OrbaxSnapshots

        return OrbaxSnapshots(self.session.cluster)

    def _prepare(self) -> None:
        if BACKEND == "jax" and self._suffix != FOLDER_SUFFIX:
            self.session.cluster.from_chief(lambda: refuse_if_too_large(self.model))
        super()._prepare()

    def _wait_for_writer(self) -> None:
        self._on_all_who_save(self.wait)
        self._wait_while(self._directory.lacks_room)
        self.rolling.note_save()

    def _wait_while(self, is_waiting: Callable[[], bool]) -> None:
        """Wait for uploads, or for a signal. Workers keep meeting, so that none seems to hang."""
        cluster, watch = self.session.cluster, self.session.watch
        while True:
            answers = [is_waiting(), self._directory.is_stopping()]
            waits, stops = cluster.sum(answers) if cluster.has_own_state else answers
            if stops or not waits:
                return
            if watch is not None:
                watch.hooks_called += 1
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _save_if_due(self) -> None:
        super()._save_if_due()
        session = self.session
        if self.rolling.is_due and not session.is_behind and not session.epoch_is_trained:
            with session.time_spent.on("checkpoints"):
                path, position = self._path_in(self._directory.rolling), session.loop_position()
                self._start_writing(path, position, resumable=True, then=lambda: None)

    def _delete(self, path: Path) -> None:
        super()._delete(path)
        self._directory.on_checkpoint_gone(path)

    def _on_all_who_save(self, work: Callable[[], None]) -> None:
        """Do something that may fail, before a part of a save that needs every worker."""
        cluster = self.session.cluster
        cluster.on_all(work) if cluster.has_own_state else work()

    def _poll(self) -> None:
        if self.session.cluster.size == 1:  # Otherwise all workers raise it when they next agree.
            super()._poll()

    def _wants_epoch_end(self) -> bool:
        return self.session.is_ending or self.saves_every_epoch

    def _metadata(self, position: Position, resumable: bool) -> dict[str, Any]:
        cluster, metadata = self.session.cluster, {}
        find = self._chiefs_metadata if cluster.is_chief else self._own_state
        self._on_all_who_save(lambda: metadata.update(find(position, resumable)))
        if cluster.has_own_state:
            metadata["workers"] = gathered(cluster, None if cluster.is_chief else metadata)
        return {"step": self.session.progress.step, **metadata}

    def _chiefs_metadata(self, position: Position, resumable: bool) -> dict[str, Any]:
        self._directory.check_ownership()
        self.session.flush_logs()
        self.history.save(self.session.callbacks, self.session.progress.step)
        self.data.undo_validation()
        return {
            "run_id": self._directory.run_id,
            "fit": self.session.fit_number,
            "log_sizes": self._directory.log_sizes(),
            "data": self.data.get_state(position.closed),
            **super()._metadata(position, resumable),
        }

    def _own_state(self, position: Position, resumable: bool) -> dict[str, Any]:
        """Return what a resume gives this worker in place of the chief's."""
        self.data.undo_validation()
        held = own_variables(self.model) if self.session.cluster.has_own_variables else {}
        return {
            "data": self.data.get_state(position.closed),
            "random": global_states(),
            "running_means": self.session.train_meter.get_state(),
            "callbacks": callback_states(self.session.callbacks, stock=False),
            "variables": {name: variables.view(variable) for name, variable in held.items()},
        }

    def _writing(self, write: Callable[[], None], path: Path, metadata: Logs) -> None:
        # The checkpoint says how long the logs were, so they must reach the disk before it does.
        for log in self._directory.logs if self._writes() else ():
            sync(log)
        self._directory.check_ownership()
        is_rolling = path.parent == self._directory.rolling
        if is_rolling:
            path.parent.mkdir(exist_ok=True)
        try:
            write()
        except NonFiniteStateError as error:
            raise DivergedError(metadata["step"], f"{error} is not finite") from None
        if not self._writes():
            return
        if metadata["resumable"]:
            self.rolling.replace_with(path)
            for listener in () if is_rolling else self.on_written:
                listener(path, metadata)
        self._directory.on_checkpoint(path)
