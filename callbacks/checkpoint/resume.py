"""Carrying on from a run's newest checkpoint."""

from __future__ import annotations

import logging
import sys
from datetime import datetime
from pathlib import Path
from typing import Callable

from ..core.differences import describe, differences
from ..core.errors import BadInputError
from ..core.executions import Logs
from ..core.files import remove_partials
from ..core.messages import logger, show
from ..core.positions import Position
from ..core.run_directory import RunDirectory
from ..runtime.callback import Callback
from ..runtime.environment import arithmetic
from ..runtime.patches import Patches
from ..runtime.resuming import data_of_fit, start_at_epoch, trace_step
from ..runtime.stack import IS_KERAS_2, KERAS_VERSION
from .format import DamagedCheckpointError, read_metadata, verify
from .ledger import Ledger
from .names import list_checkpoints
from .restoring import decoded, make_variables, restore_variables
from .states import restore_callbacks, restore_random

_console = logging.getLogger("logging_callback")


class ResumeCallback(Callback):
    """Restores the newest whole checkpoint that the loop can begin at, if there is one.

    Keras's own `fit` can begin only at an epoch's start. Checkpoints that are passed over are moved
    to `checkpoints/set_aside/`, and the logs are cut back to where they stood.

    Attributes:
        on_resumed: Called with the checkpoint and its metadata.
    """

    def __init__(self, directory: RunDirectory) -> None:
        super().__init__()
        self.on_resumed: list[Callable[[Path, Logs], None]] = []
        self._directory = directory
        self._patches = Patches()
        self._fits = 0
        self._is_done = False
        self._restore_again: Callable[[], None] | None = None

    def begin(self) -> None:
        # Other callbacks reset their state in this hook, so it is put back after all of them.
        if self.session.training:
            self._fits += 1
            if not self._is_done:
                self.session.after_hook(self._resume)

    def before_training(self) -> None:
        self._patches.undo()
        again, self._restore_again = self._restore_again, None
        if again is not None:
            self.session.after_hook(again)

    def end(self, error: BaseException | None) -> None:
        self._patches.undo()
        self._restore_again = None

    def _resume(self) -> None:
        cluster = self.session.cluster
        passed_over: list[Path] = []
        name = cluster.from_chief(lambda: self._newest_usable(passed_over))
        found = None if name is None else self._read(name)
        if found is not None and found[1].get("fit", 1) > self._fits:
            self._skip_this_fit()
            return
        if found is not None:
            self._restore(*found)
        self._is_done = True
        if not cluster.is_chief:
            return
        # Nothing on disk changes until the checkpoint has been found to suit the model.
        self._set_aside(passed_over)
        remove_partials(self._directory.path, self._directory.checkpoints)
        Ledger(self._directory).forget_after(0 if found is None else found[1]["step"])
        self._directory.cut_logs({} if found is None else found[1].get("log_sizes", {}))
        self._directory.update_summary(steps=self.session.progress.step)
        if found is None:
            self._directory.update_summary(best=None, test=None)
            return
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        earlier = self._directory.read_summary().get("resumes", [])
        self._directory.update_summary(resumes=[*earlier, {"step": found[1]["step"], "time": now}])
        for listener in self.on_resumed:
            listener(*found)

    def _skip_this_fit(self) -> None:
        """A script may give one list to several calls, as in fine-tuning. This one had ended."""
        show(_console, f"Skipping fit number {self._fits}: the run has got to a later one")
        if self.session.own_loop is None:
            start_at_epoch(self.model, sys.maxsize, self._patches)
        else:
            self.session.own_loop.start = Position(closed=True, stopped=True)

    def _read(self, name: str) -> tuple[Path, Logs]:
        path, cluster = self._directory.checkpoints / name, self.session.cluster
        if cluster.sum([not path.exists()])[0]:
            message = f"Not every worker can see {path}. To resume, they need a shared file system."
            cluster.raise_together(BadInputError(message))
        return path, decoded(path, read_metadata(path) or {})

    def _newest_usable(self, passed_over: list[Path]) -> str | None:
        for path in reversed(list_checkpoints(self._directory.checkpoints)):
            try:
                metadata = read_metadata(path) if verify(path) else None
            except DamagedCheckpointError as error:
                logger.warning("fitrig: %s. It is passed over.", error)
                passed_over.append(path)
                continue
            if metadata is None:
                continue
            if not metadata["resumable"]:
                logger.warning("fitrig: %s is passed over: a callback failed at it.", path.name)
                passed_over.append(path)
                continue
            if self.session.own_loop is not None or metadata["position"]["closed"]:
                return path.name
            passed_over.append(path)
            self.session.notices.warn(
                "mid-epoch",
                f"{path.name} is passed over, because `model.fit` can begin only at the start of "
                "an epoch. `fitrig.training.fit` can begin at any step.",
            )
        return None

    def _restore(self, path: Path, metadata: Logs) -> None:
        session, model, loop = self.session, self.model, self.session.own_loop
        position, wrote = Position(**metadata["position"]), metadata["arithmetic"]["keras"]
        if wrote.startswith("2.") != IS_KERAS_2:
            raise BadInputError(
                f"Cannot resume {self._directory.name} on Keras {KERAS_VERSION}: Keras {wrote} "
                "wrote it, and keeps an optimizer's state in another way. Resume it there."
            )
        if loop is not None and metadata["loop"] is not None:
            changes = differences(metadata["loop"], loop.identity)
            if changes:
                raise BadInputError(f"Cannot resume {self._directory.name}: {describe(changes)}.")
        recorded = metadata["arithmetic"]
        now = {key: value for key, value in arithmetic(model).items() if key in recorded}
        changes = differences(recorded, now)
        if changes and session.cluster.is_chief:
            logger.warning("fitrig: results may differ in their last bits: %s.", describe(changes))
        mid_epoch = loop is not None and not position.closed

        def trace() -> None:
            trace_step(model, data_of_fit(session.call.variables) if loop is None else loop.data())

        def restore() -> None:
            restore_variables(model, path, metadata["variables"])
            restore_callbacks(session.callbacks, metadata["callbacks"])
            restore_random(metadata["random"])

        make_variables(model, path, metadata["variables"], trace, metrics=mid_epoch)
        session.resume_at(position, metadata["progress"])
        restore()
        if loop is not None:
            loop.start = position
            # The epoch's begin hooks will run a second time, and may lower the learning rate again.
            self._restore_again = restore if mid_epoch else None
        else:
            epoch = max(position.epoch + 1, session.call.variables.get("initial_epoch", 0))
            start_at_epoch(model, sys.maxsize if position.stopped else epoch, self._patches)
        if session.cluster.is_chief:
            show(_console, f"Resuming from {path.name}")

    def _set_aside(self, paths: list[Path]) -> None:
        folder = self._directory.checkpoints / "set_aside"
        for path in paths:
            folder.mkdir(exist_ok=True)
            path.replace(folder / path.name)
