"""How many steps to run in one execution."""

from __future__ import annotations

from typing import Literal

_MOST_STEPS = 1000


class Pacer:
    """Gives a fixed number of steps or, for "auto", as many as take a quarter of a second.

    That is long enough to hide the cost of Python, and short enough to feel alive.

    Attributes:
        most: The greatest number that it will give.
        steps: The number for the next execution.
        seconds: How long an execution should take.
    """

    seconds = 0.25

    def __init__(self, setting: int | Literal["auto"]) -> None:
        self._auto = setting == "auto"
        self.most = _MOST_STEPS if setting == "auto" else setting
        self.steps = 1 if self._auto else self.most

    def observe(self, steps: int, seconds: float) -> None:
        """Learn from an execution."""
        if self._auto:
            fitting = int(self.seconds * steps / max(seconds, 1e-9))
            self.steps = max(1, min(fitting, self.most))
