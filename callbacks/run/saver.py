"""Saving a run's checkpoints, with all that a resume needs."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any, Callable, Sequence

from ..backends import variables
from ..checkpoint.callback_states import HistoryLog, callback_states
from ..checkpoint.frozen import FrozenWeights
from ..checkpoint.loading import require_orbax
from ..checkpoint.saver import Saver
from ..checkpoint.snapshots import NonFiniteStateError, Snapshots, refuse_if_too_large
from ..checkpoint.worker_states import gathered, own_variables
from ..compat.random_state import global_states
from ..compat.version import BACKEND, IS_KERAS_2
from ..core.cluster import Cluster
from ..core.errors import BadInputError, DivergedError
from ..core.executions import Logs
from ..core.progress import Position
from ..core.schedule import Schedule
from ..loop.data_position import DataPosition
from ..loop.loop import Loop
from ..scores.retention import own_checkpoints
from ..scores.scorer import Scorer
from ..storage.checksums import FOLDER_SUFFIX
from ..storage.files import remove, sync, write_bytes
from ..storage.run_directory import RunDirectory
from ..storage.summaries import FORMAT_VERSIONS
from .early_stops import EarlyStops

_SECONDS_BETWEEN_LOOKS = 0.1


class RunSaver(Saver):
    """Adds the place in the data and the logs' sizes, and reports a weight that is not finite.

    The chief alone writes, except for the shards of the format "orbax". Workers that have state of
    their own send that state to the chief. Other workers only keep count of what the chief saves.

    The rolling checkpoint is in `checkpoints/rolling/`, where no sweep, score or retention looks.
    It is deleted as soon as any later checkpoint is whole.

    Args:
        schedule: Is told of each save.
        directory: The run.
        format: "h5", "orbax" or "trainable".
        on_written: Each is given each new checkpoint's metadata, on the background thread.
        scorer: Is then given the checkpoint and its metadata, unless it is the rolling checkpoint.
        on_divergence: Is given the error of a checkpoint that is not finite, and may raise it.
    """

    def __init__(
        self,
        schedule: Schedule,
        directory: RunDirectory,
        format: str,
        on_written: Sequence[Callable[[Logs], None]],
        scorer: Scorer,
        on_divergence: Callable[[DivergedError], None],
    ) -> None:
        super().__init__(schedule)
        if format == "orbax":
            require_orbax()
            self._suffix = FOLDER_SUFFIX
        if format == "trainable" and IS_KERAS_2:
            raise BadInputError("The checkpoint format 'trainable' needs Keras 3.")
        self._directory, self._format = directory, format
        self._frozen: FrozenWeights | None = None
        self._iterator_state: bytes | None = None
        self._on_written, self._scorer, self._on_divergence = on_written, scorer, on_divergence
        self._rolling: list[Path] = []

    def begin_run(
        self, loop: Loop, data: DataPosition, history: HistoryLog, stops: EarlyStops
    ) -> None:
        self._data, self._history, self._stops = data, history, stops
        self.begin(loop, self._directory.checkpoints)
        data.keep_landmarks_in(self._iterator_file)

    def before_training(self) -> None:
        super().before_training()
        directory = self._directory
        found = own_checkpoints(directory, directory.rolling) if self._writes() else ()
        self._rolling = [path for path, _ in found]  # An earlier process may have left one.
        if self._suffix == FOLDER_SUFFIX:
            self._refuse_separate_disks()
        version = FORMAT_VERSIONS[self._format]
        if self._writes() and version > directory.last_summary.get("format_version", 1):
            directory.update_summary(format_version=version)  # Older versions now refuse the run.
        if self._frozen is not None and self._takes_part():
            self._frozen.watch(self._loop.synced_model)

    def resumed_from(self, path: Path, position: Position) -> None:
        """If the resumed epoch has no steps left, have its end take this checkpoint's place."""
        if not position.closed:
            self._saved = path, position

    def save_rolling(self) -> None:
        path, position = self._path_in(self._directory.rolling), self._loop.state.position()
        self._start_writing(path, position, resumable=True, then=lambda: None)

    def save_and_wait(self) -> None:
        """Save the present step unless it is saved already, and wait for the file."""
        if self.has_unsaved_steps:
            self.save()
        self.wait()

    def save_again(self) -> None:
        """Replace the checkpoint from which the run has just resumed, now that it has a score."""
        if self._saved is not None:
            self._saved = self._saved[0], Position()
            self.save()

    def finish(self, error: BaseException | None) -> None:
        finish = super().finish
        if error is not None:
            finish(error)
            return
        self._cluster.on_all(lambda: finish(None))
        if self._cluster.has_own_state:  # The chief's wait for its last upload must be short.
            self._wait_while(self._directory.is_uploading)

    @property
    def _cluster(self) -> Cluster:
        return self._loop.state.cluster

    @property
    def _iterator_file(self) -> Path:
        return self._directory.iterators / str(self._cluster.rank)

    def _is_due_at_the_end(self, error: BaseException | None) -> bool:
        if error is None:  # A loop written by hand need not end with an epoch.
            return self._schedule.due.save or self.has_unsaved_steps
        # A save needs every worker that has state of its own, and the others would not come.
        return super()._is_due_at_the_end(error) and not self._cluster.has_own_state

    def _refuse_separate_disks(self) -> None:
        cluster, own = self._cluster, str(self._directory.path)
        if cluster.sum([own != cluster.broadcast(own)])[0]:
            cluster.raise_together(
                BadInputError(
                    "With the format 'orbax', all workers write to one working folder. Set "
                    "FITRIG_WORK_DIR to a folder on a file system that they share."
                )
            )

    def _writes(self) -> bool:
        return self._cluster.is_chief

    def _takes_part(self) -> bool:
        return self._writes() or self._cluster.has_own_state

    def _new_snapshots(self) -> Any:
        if self._format == "trainable":
            self._frozen = FrozenWeights(self._directory.frozen if self._writes() else None)
        if self._suffix != FOLDER_SUFFIX:
            return Snapshots(self._writes(), self._frozen)
        from ..checkpoint.orbax_format import OrbaxSnapshots

        return OrbaxSnapshots(self._cluster)

    def _prepare(self) -> None:
        if BACKEND == "jax" and self._format == "h5":
            self._cluster.from_chief(lambda: refuse_if_too_large(self._loop.synced_model))
        super()._prepare()

    def _wait_for_writer(self) -> None:
        self._on_all_who_save(self.wait)
        self._wait_while(self._directory.lacks_room)

    def _wait_while(self, is_waiting: Callable[[], bool]) -> None:
        """Wait for uploads, or for a signal. Workers go on exchanging, so none seems to hang."""
        while True:
            answers = [is_waiting(), self._directory.is_stopping()]
            waits, stops = self._cluster.sum(answers) if self._cluster.has_own_state else answers
            if stops or not waits:
                return
            self._loop.watch.hooks_called += 1  # The watchdog takes this for a sign of life.
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _delete(self, path: Path) -> None:
        remove(path)
        self._directory.on_checkpoint_gone(path)

    def _on_all_who_save(self, work: Callable[[], None]) -> None:
        """Do work that may fail, before a part of a save that needs every worker."""
        self._cluster.on_all(work) if self._cluster.has_own_state else work()

    def _metadata(self, position: Position, resumable: bool) -> dict[str, Any]:
        cluster, metadata = self._cluster, {}
        find = self._chiefs_metadata if cluster.is_chief else self._own_state
        self._on_all_who_save(lambda: metadata.update(find(position, resumable)))
        self._iterator_state = self._data.take_landmark()
        if cluster.has_own_state:
            metadata["workers"] = gathered(cluster, None if cluster.is_chief else metadata)
        return {"step": self._loop.progress.step, **metadata}

    def _chiefs_metadata(self, position: Position, resumable: bool) -> dict[str, Any]:
        loop, data = self._loop, self._data
        self._directory.check_ownership()
        loop.tell_members("flush")
        data.validation.undo()
        place, state = data.get_state(position.closed), super()._metadata(position, resumable)
        self._history.save(loop.callbacks, loop.progress.step, self._script.take_added_items())
        return {
            "run_id": self._directory.run_id,
            "fit": loop.state.fit_number,
            "log_sizes": self._directory.log_sizes(),
            "data": place,
            "data_ids": dict(self._scorer.before_save()),
            **state,
            "loop": data.by_step and data.by_step.identity(),
            "stopped_by": self._stops.describe(loop.state.stopped_by) if position.stopped else None,
        }

    def _own_state(self, position: Position, resumable: bool) -> dict[str, Any]:
        """Return the state that a resume gives this worker in place of the chief's."""
        self._data.validation.undo()
        held = own_variables(self._loop.synced_model) if self._cluster.has_own_variables else {}
        return {
            "data": self._data.get_state(position.closed),
            "random": global_states(),
            "running_means": self._loop.train_meter.get_state(),
            "callbacks": callback_states(self._loop.callbacks),
            "variables": {name: variables.view(variable) for name, variable in held.items()},
        }

    def _write(self, write: Callable[[], None], path: Path, metadata: Logs) -> None:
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
            self._on_divergence(DivergedError(metadata["step"], f"{error} is not finite"))
            return
        self._write_iterator_state()
        if not self._writes():
            return
        if metadata["resumable"]:
            self._replace_rolling(path, is_rolling)
            for tell in self._on_written:
                tell(metadata)
            if not is_rolling:
                self._scorer.judge(path, metadata)
        self._directory.on_checkpoint(path)

    def _write_iterator_state(self) -> None:
        """It is kept out of the checkpoint, which users share, because it holds samples."""
        content, self._iterator_state = self._iterator_state, None
        if content is not None and self._directory.private.is_dir():
            self._directory.iterators.mkdir(exist_ok=True)
            write_bytes(self._iterator_file, content)

    def _replace_rolling(self, path: Path, is_rolling: bool) -> None:
        """Delete the rolling checkpoint, now that a later checkpoint of either kind is whole."""
        for earlier in (each for each in self._rolling if each != path):
            self._delete(earlier)
        if self._rolling and not is_rolling:
            with contextlib.suppress(OSError):  # The folder may hold a file of the user's.
                self._directory.rolling.rmdir()
        self._rolling = [path] if is_rolling else []
