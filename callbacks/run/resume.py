"""Carrying on from a run's newest checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, NamedTuple

from ..checkpoint.callback_states import HistoryLog
from ..checkpoint.choice import Metadata, ResumePoint, choose_checkpoint, unreadable
from ..checkpoint.format import DamagedCheckpointError, Verified, read_metadata, verify
from ..checkpoint.loading import decoded
from ..checkpoint.restorer import Restorer
from ..compat.version import IS_KERAS_2, KERAS_VERSION
from ..core.differences import describe, differences
from ..core.errors import BadInputError
from ..core.executions import Logs
from ..core.messages import console, logger, show
from ..loop.data_position import DataPosition
from ..loop.loop import Loop
from ..storage.checksums import FOLDER_SUFFIX, is_placeholder, stored_checksum
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import SetAside
from .rewind import rewind, start_again


class Restored(NamedTuple):
    """A checkpoint that has been restored. `goes_on` says whether training begins just there."""

    path: Path
    metadata: Logs
    goes_on: bool


class Resumer:
    """Restores the run's newest whole checkpoint, if there is one, and has `fit` begin there.

    Checkpoints that are passed over are moved to `checkpoints/set_aside/`, and the rows that the
    logs have gained since the checkpoint to `set_aside/`.

    Args:
        directory: The run.
        verified: A checkpoint that the caller has just verified, and that is not verified again.
    """

    def __init__(self, directory: RunDirectory, verified: Path | None = None) -> None:
        self._directory = directory
        self._verified = verified
        self._choice = ResumePoint(None, {}, {})
        self._damaged: dict[Path, str] = {}
        self._restorer: Restorer | None = None
        self._unread_input: Callable[[], Any] | None = None

    def begin(self, loop: Loop, data: DataPosition, history: HistoryLog) -> None:
        self._loop, self._data, self._history, self._restorer = loop, data, history, None
        self._cluster = loop.state.cluster
        if loop.state.fit_number == 1:
            self._directory.awaits_resume, self._unread_input = True, None

    def resume(self, check_for_signal: Callable[[], None]) -> Restored | None:
        """Restore a checkpoint and cut the run's files back to it, unless an earlier call has.

        Args:
            check_for_signal: Is called while the data is read up to its place.
        """
        self._warn_of_unread_input()
        directory, cluster, self._damaged = self._directory, self._cluster, {}
        if not directory.awaits_resume:
            return None
        name = cluster.from_chief(self._choose)
        while name is not None and self._is_damaged(directory.checkpoints / name):
            name = cluster.from_chief(self._choose)
        found, resumed = None if name is None else self._read(name), None
        restorer = self._restorer = Restorer(self._loop, self._data, self._warn)
        if found is not None and self._is_of_a_later_fit(found[1]):
            self._say(
                f"Skipping fit number {self._loop.state.fit_number}: the run has got to a later one"
            )
            restorer.skip_all_epochs()
            return None
        for reason in self._choice.passed_over.values():
            self._warn(reason)
        passed_over = list(self._choice.passed_over)
        # Nothing in the run changes until the checkpoint has been found to suit the model.
        if found is not None:
            (path, metadata), aside = found, SetAside(directory.set_aside, found[1]["step"])
            records = self._records(metadata)
            resumed = Restored(
                *found, restorer.restore(path, metadata, records, aside.add, check_for_signal)
            )
            self._say(f"Resuming from {path.name}")
            if cluster.is_chief:
                with directory.rewinding():
                    rewind(directory, metadata, passed_over, aside)
        elif cluster.is_chief:
            with directory.rewinding():
                start_again(directory, passed_over)
        directory.awaits_resume, directory.as_found = False, {}
        return resumed

    def before_training(self) -> None:
        if self._restorer is not None:
            self._restorer.before_training()

    def end(self) -> None:
        restorer, self._restorer = self._restorer, None
        if restorer is not None:
            restorer.close()
            if restorer.first_epoch and not self._loop.train_meter.steps_run:
                self._unread_input = self._data.input_with_memory

    def _warn_of_unread_input(self) -> None:
        unread, present = self._unread_input, self._data.input_with_memory
        if unread is not None and present is not None and unread() is present():
            self._warn(
                "an earlier call to `fit` was skipped, and did not read the input that this one "
                "shares with it. So its order may differ from an unbroken run's. Make the input "
                "anew for each call."
            )

    def _choose(self) -> str | None:
        inside_epochs = self._data.why_unsupported is None
        self._choice = choose_checkpoint(
            self._directory, self._objection, inside_epochs=inside_epochs, check=self._check
        )
        path = self._choice.checkpoint
        return None if path is None else path.relative_to(self._directory.checkpoints).as_posix()

    def _check(self, path: Path) -> Verified | None:
        """Verify a checkpoint. Of a folder, each worker reads a share of the files."""
        if path in self._damaged:
            raise DamagedCheckpointError(self._damaged[path])
        if path == self._verified:
            return Verified(stored_checksum(path) or "", read_metadata(path) or {})
        return verify(path, slice(self._cluster.rank, None, self._cluster.size))

    def _is_damaged(self, path: Path) -> bool:
        """Return whether another worker finds damage in its share of the chosen folder."""
        cluster, problem = self._cluster, ""
        if path.suffix != FOLDER_SUFFIX or cluster.size == 1:
            return False

        def check() -> None:
            nonlocal problem
            try:
                if not cluster.is_chief and path.exists():  # Else `_read` says what is wrong.
                    self._check(path)
            except DamagedCheckpointError as error:
                problem = str(error)

        cluster.on_all(check)
        problems = [each.decode() for each in cluster.gather(problem.encode()) if each]
        if problems:
            self._damaged[path] = problems[0]
        return bool(problems)

    def _objection(self, metadata: Metadata) -> str | None:
        wrote, by_step = metadata["arithmetic"]["keras"], self._data.by_step
        if wrote.startswith("2.") != IS_KERAS_2:
            return (
                f"Keras {wrote} wrote it, and keeps an optimizer's state in another way than Keras "
                f"{KERAS_VERSION} does. Resume it there"
            )
        if by_step is None or metadata["loop"] is None or self._is_of_a_later_fit(metadata):
            return None
        return describe(differences(metadata["loop"], by_step.identity()))

    def _is_of_a_later_fit(self, metadata: Metadata) -> bool:
        """Return whether this call had ended before the checkpoint, as fine-tuning's first may."""
        return bool(metadata.get("fit", 1) > self._loop.state.fit_number)

    def _read(self, name: str) -> tuple[Path, Logs]:
        path, cluster = self._directory.checkpoints / name, self._cluster
        if cluster.sum([not path.exists() or is_placeholder(path)])[0]:
            cluster.from_chief(self._directory.publish)  # Workers on other disks use the bucket.
            cluster.on_all(lambda: self._directory.fetch(path))
        if cluster.sum([not path.exists()])[0]:
            message = f"Not every worker can see {path}. To resume, they need a shared file system."
            cluster.raise_together(BadInputError(message))
        try:
            return path, decoded(path, read_metadata(path) or {})
        except OSError as error:
            raise unreadable(self._directory, path, error) from error

    def _records(self, metadata: Logs) -> dict[str, Any]:
        size = metadata.get("log_sizes", {}).get(self._directory.history.name, 0)
        records, is_whole = self._history.load(metadata["step"], size)
        if not is_whole:
            self._warn(
                f"{self._directory.name}/.fitrig/history.jsonl is missing or damaged, so `History` "
                "and any `CSVLogger` may lack earlier epochs. metrics.jsonl has the run's rows."
            )
        return records

    def _say(self, line: str) -> None:
        if self._cluster.is_chief:
            show(console, line)

    def _warn(self, message: str) -> None:
        if self._cluster.is_chief:
            logger.warning("fitrig: %s", message)
