"""The errors that callers tell apart, and help with wording them."""

from __future__ import annotations

import difflib
from typing import Iterable


class BadInputError(ValueError):
    """The user gave something that cannot be used. The command line exits with 2."""


class DivergedError(FloatingPointError):
    """The loss or a weight is not finite, or has spiked for good. The command line exits with 3.

    Attributes:
        step: The step at which that was first seen.
    """

    def __init__(self, step: int, problem: str) -> None:
        super().__init__(step, problem)
        self.step = step
        self.advice = ""  # How to find out more. Whoever knows the run adds it.

    def __str__(self) -> str:
        return f"The run diverged at step {self.step}: {self.args[1]}.{self.advice}"


class WorkerLostError(OSError):
    """Another worker has died, is stuck or has failed. The command line exits with 1."""


class StalledError(TimeoutError):
    """No step has ended for `stall_timeout_seconds`. The process exits with 1."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean 'x'?" for the nearest known name, or "" if none is near."""
    near = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {near[0]!r}?" if near else ""
