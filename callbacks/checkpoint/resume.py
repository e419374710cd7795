"""Carrying on from a run's newest checkpoint."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, Callable

from ..base import Callback
from ..compat.version import IS_KERAS_2, KERAS_VERSION
from ..core.differences import describe, differences
from ..core.errors import BadInputError
from ..core.executions import Logs
from ..core.messages import console, logger, show
from ..core.progress import Position
from ..storage.checksums import FOLDER_SUFFIX, is_placeholder
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import SetAside
from .choice import Metadata, ResumePoint, choose_checkpoint, unreadable
from .format import DamagedCheckpointError, Verified, read_metadata, verify
from .restorer import Restorer
from .restoring import decoded
from .rewinding import rewind, start_again
from .run_checkpoints import RunCheckpointCallback
from .stopping import StopSignalsCallback


class ResumeCallback(Callback):
    """Restores the run's newest whole checkpoint, if there is one, and has `fit` begin there.

    Checkpoints that are passed over are moved to `checkpoints/set_aside/`, and the rows that the
    logs have gained since to `set_aside/`.

    Attributes:
        on_resumed: Called with the checkpoint and its metadata.
    """

    def __init__(
        self,
        directory: RunDirectory,
        checkpoints: RunCheckpointCallback,
        signals: StopSignalsCallback,
    ) -> None:
        super().__init__()
        self.on_resumed: list[Callable[[Path, Logs], None]] = []
        self._directory = directory
        self._checkpoints = checkpoints
        self._signals = signals
        self._has_warned = False
        self._choice = ResumePoint(None, {})
        self._damaged: dict[Path, str] = {}
        self._restorer: Restorer | None = None
        self._unread_input: Callable[[], Any] | None = None

    def begin(self) -> None:
        # Other callbacks reset their state in this hook, so it is put back after all of them.
        self._restorer = None
        if self.session.training:
            if self.session.fit_number == 1:
                self._directory.awaits_resume, self._unread_input = True, None
            self._checkpoints.follow(self.session)
            self._fall_back_if_needed()
            self.session.after_hook(self._warn_of_unread_input)
            if self._directory.awaits_resume:
                self.session.after_hook(self._resume)

    def before_training(self) -> None:
        if self._restorer is not None:
            self._restorer.before_training()

    def end(self, error: BaseException | None) -> None:
        if (
            self._restorer is not None
            and self._restorer.first_epoch
            and not self.session.steps_trained
        ):
            self._unread_input = self._checkpoints.data.input_with_memory

    def _warn_of_unread_input(self) -> None:
        unread, present = self._unread_input, self._checkpoints.data.input_with_memory
        if unread is not None and present is not None and unread() is present():
            self._warn(
                "an earlier call to `fit` was skipped, and did not read the input that this one "
                "shares with it. So its order may differ from an unbroken run's. Make the input "
                "anew for each call."
            )

    def _fall_back_if_needed(self) -> None:
        reason = self._checkpoints.data.why_unsupported
        self._checkpoints.saves_every_epoch = reason is not None
        if reason is not None and not self._has_warned:
            self._has_warned = True
            what = "this run can resume only from an epoch's end, where it now always saves"
            self.session.warn_of_loss(what, reason)

    def _resume(self) -> None:
        started = time.perf_counter()
        if self._resume_if_saved():
            self.session.time_spent.add("restarts", time.perf_counter() - started)

    def _resume_if_saved(self) -> bool:
        cluster = self.session.cluster
        self._damaged = {}
        name = cluster.from_chief(self._choose)
        while name is not None and self._is_damaged(self._directory.checkpoints / name):
            name = cluster.from_chief(self._choose)
        found = None if name is None else self._read(name)
        restorer = self._restorer = Restorer(self.session, self._checkpoints.data, self._warn)
        if found is not None and self._is_of_a_later_fit(found[1]):
            self._skip_this_fit(restorer)
            return False
        for reason in self._choice.passed_over.values():
            self._warn(reason)
        directory, passed_over = self._directory, list(self._choice.passed_over)
        # Nothing in the run changes until the checkpoint has been found to suit the model.
        if found is not None:
            aside = SetAside(directory.set_aside, found[1]["step"])
            self._restore(restorer, *found, aside)
            if cluster.is_chief:
                with directory.rewinding():
                    rewind(directory, found[1], passed_over, aside)
        elif cluster.is_chief:
            with directory.rewinding():
                start_again(directory, passed_over)
        directory.awaits_resume, directory.as_found = False, {}
        if found is not None and cluster.is_chief:
            for listener in self.on_resumed:
                listener(*found)
        return found is not None

    def _choose(self) -> str | None:
        inside_epochs = self._checkpoints.data.why_unsupported is None
        self._choice = choose_checkpoint(
            self._directory, self._objection, inside_epochs, self._check
        )
        path = self._choice.checkpoint
        return None if path is None else path.relative_to(self._directory.checkpoints).as_posix()

    def _check(self, path: Path) -> Verified | None:
        """Verify a checkpoint. Of a folder, each worker reads a share of the files."""
        if path in self._damaged:
            raise DamagedCheckpointError(self._damaged[path])
        cluster = self.session.cluster
        return verify(path, slice(cluster.rank, None, cluster.size))

    def _is_damaged(self, path: Path) -> bool:
        """Return whether another worker finds damage in its share of the chosen folder."""
        cluster, problem = self.session.cluster, ""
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
        wrote, loop = metadata["arithmetic"]["keras"], self.session.own_loop
        if wrote.startswith("2.") != IS_KERAS_2:
            return (
                f"Keras {wrote} wrote it, and keeps an optimizer's state in another way than Keras "
                f"{KERAS_VERSION} does. Resume it there"
            )
        if loop is None or metadata["loop"] is None or self._is_of_a_later_fit(metadata):
            return None
        return describe(differences(metadata["loop"], loop.identity))

    def _is_of_a_later_fit(self, metadata: Metadata) -> bool:
        return bool(metadata.get("fit", 1) > self.session.fit_number)

    def _skip_this_fit(self, restorer: Restorer) -> None:
        """Skip a call to `fit` that had ended before the checkpoint was saved.

        A script may give one list to several calls, as in fine-tuning. This one had ended.
        """
        if self.session.cluster.is_chief:
            number = self.session.fit_number
            show(console, f"Skipping fit number {number}: the run has got to a later one")
        restorer.skip_all_epochs()

    def _read(self, name: str) -> tuple[Path, Logs]:
        path, cluster = self._directory.checkpoints / name, self.session.cluster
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

    def _restore(self, restorer: Restorer, path: Path, metadata: Logs, aside: SetAside) -> None:
        records, check_for_signal = self._records(metadata), self._signals.stop_if_received
        if restorer.restore(path, metadata, records, aside.add, check_for_signal):
            self._checkpoints.resumed_from(path, Position(**metadata["position"]))
        if self.session.cluster.is_chief:
            show(console, f"Resuming from {path.name}")

    def _records(self, metadata: Logs) -> dict[str, Any]:
        size = metadata.get("log_sizes", {}).get(self._directory.history.name, 0)
        records, is_whole = self._checkpoints.history.load(metadata["step"], size)
        if not is_whole:
            self._warn(
                f"{self._directory.name}/.fitrig/history.jsonl is missing or damaged, so `History` "
                "and any `CSVLogger` may lack earlier epochs. metrics.jsonl has the run's rows."
            )
        return records

    def _warn(self, message: str) -> None:
        if self.session.cluster.is_chief:
            logger.warning("fitrig: %s", message)
