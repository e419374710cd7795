"""Validating beside a trainer that is still at work."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from ...callbacks.checkpoint.ledger import Ledger
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ...callbacks.core.run_directory import RunDirectory

_SECONDS_TO_START = 60
_SECONDS_BETWEEN_LOOKS = 0.2


@contextlib.contextmanager
def following(directory: RunDirectory) -> Iterator[None]:
    """Wait for a run that is only now starting. Then keep it from deleting what is not seen."""
    if not directory.holds_run:
        logger.warning("fitrig: waiting %d s for %s to start.", _SECONDS_TO_START, directory.name)
    deadline = time.monotonic() + _SECONDS_TO_START
    while not (directory.holds_run and directory.config.exists()):
        if time.monotonic() > deadline:
            raise BadInputError(f"No run has started in {directory.name}.")
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    directory.private.mkdir(exist_ok=True)
    lock = Ledger(directory).follower
    lock.acquire()
    try:
        yield
    finally:
        lock.release()


def until_the_run_ends(directory: RunDirectory, catch_up: Callable[[], None]) -> None:
    """Catch up whenever the checkpoints change, and a last time once the trainer has gone."""
    seen = None
    while directory.is_live:
        folder = directory.checkpoints
        present = sorted(folder.iterdir()) if folder.is_dir() else []
        if present != seen:
            seen = present
            catch_up()
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    catch_up()
    if directory.read_summary().get("status") == "running":
        logger.warning("fitrig: the trainer of %s has died before the run's end.", directory.name)
