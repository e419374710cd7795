"""Telling the user things, whether or not they have set up logging."""

from __future__ import annotations

import logging
import sys
from typing import Sequence

# Warnings are logged, not raised through `warnings`: a filter that turns warnings into errors
# must not end a run. With no logging set-up, Python prints them to standard error.
logger = logging.getLogger("fitrig")
# Rows, and what else a run says as it goes.
console = logging.getLogger("logging_callback")


class Notices:
    """Warnings that are each given once, unless `is_quiet` is set."""

    def __init__(self) -> None:
        self.is_quiet = False
        self._given: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._given and not self.is_quiet:
            self._given.add(topic)
            logger.warning("fitrig: %s", message)


def show(target: logging.Logger, line: str, below_progress_bar: bool = False) -> None:
    """Log a line at INFO, or print it if logging would drop it and nobody asked for quiet."""
    if target.isEnabledFor(logging.INFO) and target.hasHandlers():
        target.info("%s", line)
    elif target.level <= logging.INFO:
        print(_over_the_progress_bar() * below_progress_bar + line, flush=True)


def _over_the_progress_bar() -> str:
    """Return what clears Keras's bar, which leaves the cursor at the end of its line."""
    if type(sys.stdout).__module__.startswith("ipykernel"):
        # A notebook knows no code for that, but erases back to a line's start.
        return "\b" * 500 + "\r"
    return "\r\033[K" if sys.stdout.isatty() else "\n"


def listed(names: Sequence[str], most: int = 10) -> str:
    """Return names for a message. Of a long list, the middle is only counted."""
    if len(names) > most:
        names = [*names[: most // 2], f"{len(names) - most:,} more", *names[-most // 2 :]]
    return ", ".join(names)
