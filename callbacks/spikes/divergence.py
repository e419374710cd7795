"""Deciding that a run has diverged, and whether `fit` raises or returns."""

from __future__ import annotations

import math

from ..compat.optimizers import skips_overflows
from ..compat.stock_callbacks import stops_on_nan
from ..core.errors import DivergedError
from ..core.executions import Execution
from ..loop.loop import Loop

# By then a loss scale has been halved to nothing, so the scale is not what overflows.
_MOST_OVERFLOWS_IN_A_ROW = 50


class Divergence:
    """Ends a call to `fit` whose loss or weights are not finite.

    If a callback of the user's stops training for that, `fit` returns as it does in stock Keras.

    Attributes:
        error: The divergence that was not raised, if any.
        has_ended_training: Whether the loss has diverged, and Keras's loop is on its way out.
    """

    def __init__(self, loop: Loop) -> None:
        self.error: DivergedError | None = None
        self.has_ended_training = False
        self._loop, self._cluster = loop, loop.state.cluster
        self._has_stopper = any(map(stops_on_nan, loop.callbacks))
        self._overflows = 0

    @property
    def tolerates_overflows(self) -> bool:
        """Whether the optimizer leaves out the update of a step that is not finite."""
        return skips_overflows(self._loop.model) and not self._is_left_to_the_user

    def check_loss(self, execution: Execution) -> None:
        losses = execution.readings["loss"].values if "loss" in execution.readings else ()
        if math.isfinite(sum(losses)) or all(map(math.isfinite, losses)):
            self._overflows = 0
            return
        is_by_step, most = len(losses) == execution.steps, 0
        if self.tolerates_overflows:
            if not is_by_step:  # Keras's mean stays so for the epoch. A save checks the weights.
                return
            most = _MOST_OVERFLOWS_IN_A_ROW
        for at, loss in enumerate(losses):
            self._overflows = 0 if math.isfinite(loss) else self._overflows + 1
            if self._overflows > most:
                step, problem = self._loop.progress.step, f"the loss is {loss}"
                problem += f", and has not been finite for {most} steps before it" * bool(most)
                problem += f" in the {execution.steps} steps that end there" * (not is_by_step)
                self._end(DivergedError(step - (execution.steps - at - 1) * is_by_step, problem))
                return

    def note_bad_weights(self, error: DivergedError) -> None:
        """On the writer's thread, a checkpoint has been left out. The next loss will show why."""
        if not self._has_stopper or self._cluster.size > 1:
            raise error
        self.error = self.error or error

    @property
    def _is_left_to_the_user(self) -> bool:
        return self._has_stopper or (self._cluster.size == 1 and self._loop.state.is_stopped)

    def _end(self, error: DivergedError) -> None:
        # The workers' losses have been combined, so every worker is here.
        if not self._is_left_to_the_user:
            self._cluster.raise_together(error)
        self.error, self.has_ended_training = self.error or error, True
        self._loop.model.stop_training = True
