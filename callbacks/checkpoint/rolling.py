"""The rolling checkpoint, which bounds what a kill can cost a run that has set no period."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Callable

from ..storage.files import remove
from ..storage.run_directory import RunDirectory
from .retention import own_checkpoints

_MOST_SECONDS = 600.0
_SECONDS_TO_WRITE = 60.0


class RollingCheckpoint:
    """Says when the run's newest checkpoint is about to be ten minutes old, and keeps just one.

    The checkpoint is in `checkpoints/rolling/`, where no sweep, score or retention looks. It is
    deleted as soon as any later checkpoint is whole.

    Args:
        directory: The run.
        is_on: Whether one ever comes due. If not, one from an earlier process is still deleted.
        clock: Gives the time in seconds.

    Attributes:
        is_due: Whether to save one now. Workers follow the chief's.
    """

    def __init__(
        self, directory: RunDirectory, is_on: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.is_due = False
        self._directory = directory
        self._is_on = is_on
        self._clock = clock
        self._saved_at = self._asked_at = 0.0
        self._files: list[Path] = []

    def start(self, adopts: bool) -> None:
        """Training begins. With `adopts`, an earlier process's rolling checkpoint is ours now."""
        found = own_checkpoints(self._directory, self._directory.rolling) if adopts else ()
        self._files = [path for path, _ in found]
        self.note_save()

    def after_execution(self) -> None:
        """Come due if the next execution, being as long as this one, would end too late."""
        now = self._clock()
        next_chance = now + (now - self._asked_at)
        is_late = next_chance - self._saved_at > _MOST_SECONDS - _SECONDS_TO_WRITE
        self.is_due |= self._is_on and is_late
        self._asked_at = now

    def note_save(self) -> None:
        """The state has just been copied for a checkpoint of either kind."""
        self.is_due, self._saved_at = False, self._clock()
        self._asked_at = self._saved_at

    def replace_with(self, path: Path) -> None:
        """Delete the rolling checkpoint, now that a later checkpoint of either kind is whole."""
        folder = self._directory.rolling
        for earlier in (each for each in self._files if each != path):
            remove(earlier)
            self._directory.on_checkpoint_gone(earlier)
        if self._files and path.parent != folder:
            with contextlib.suppress(OSError):  # It may hold something of the user's.
                folder.rmdir()
        self._files = [path] if path.parent == folder else []
