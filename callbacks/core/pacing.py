"""How many steps to run in each execution, where `steps_per_execution` does not decide."""

from __future__ import annotations

from typing import Any, Callable, Literal

# The key of the callbacks' `params` under which the harness passes its pacer.
PACER = "fitrig_pacer"
_MOST_STEPS = 1000


class Pacer:
    """Gives a fixed number of steps or, for "auto", as many as take a quarter of a second.

    That is long enough to hide the cost of Python, and short enough to feel alive.

    Attributes:
        most: The greatest number of steps in an execution.
        next_steps: How many steps the next execution may run. Workers must agree on it.
        steps: How many steps a call to the train function now runs.
        is_halted: Set to leave the loop at once. Unlike `stop_training`, a halt does not end the
            epoch, so the run can later go on as if it had never stopped.
    """

    seconds = 0.25

    def __init__(self, setting: int | Literal["auto"]) -> None:
        self._is_auto = setting == "auto"
        self.most = _MOST_STEPS if setting == "auto" else setting
        self.next_steps = 1 if self._is_auto else self.most
        self.steps = 1
        self.is_halted = False

    def observe(self, steps: int, seconds: float) -> None:
        """Choose `next_steps` from how long an execution took."""
        if self._is_auto:
            fitting = int(self.seconds * steps / max(seconds, 1e-9))
            self.next_steps = max(1, min(fitting, self.most))

    def with_steps(self, steps: int, train: Callable[[], Any]) -> Any:
        """Call the train function outside Keras's loop, for this many steps."""
        before, self.steps = self.steps, steps
        try:
            return train()
        finally:
            self.steps = before
