"""How far a model has been trained, and where in Keras's loop the run stands."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field
from typing import Any, Mapping

# Epoch lengths and periods are floats. A position this close to a whole step is that step.
_ROUNDING_STEPS = 1e-6


def ceil_steps(steps: float) -> int:
    """Round up to a whole step, without being fooled by 0.1 * 30 = 3.0000000000000004."""
    return math.ceil(steps - _ROUNDING_STEPS)


class Progress:
    """Steps, epochs and training time of one model, over all its calls to `fit`.

    The length of an epoch is either given (`fix_epoch_length`), and then the epoch is simply
    steps over length, or found from the run, and then each of Keras's epochs counts as one.
    A batch that is skipped is no step, but may count as a part of its epoch.

    Attributes:
        step: Batches trained so far.
        seconds: Time spent training. Validation is left out.
        epoch_length: Steps in an epoch, or None while that is unknown.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Go back to the beginning, for a new run."""
        self.step = 0
        self.seconds = 0.0
        self.epoch_length: float | None = None
        self._length_is_fixed = False
        # The epoch is a straight line through this point.
        self._origin_step = 0
        self._origin_epoch = 0.0
        # The step that each skipped batch since then would have been.
        self._skips: list[int] = []

    @property
    def epoch(self) -> float | None:
        """Epochs trained so far, fractional; None while the length of an epoch is unknown."""
        return self.epoch_at(self.step)

    @property
    def whole_epochs_or_more(self) -> float:
        """The epoch or, while an epoch's length is unknown, a lower bound on it."""
        epoch = self.epoch
        return self._origin_epoch if epoch is None else epoch

    def epoch_at(self, step: int) -> float | None:
        """Return the epoch at a step of the current epoch."""
        if self.epoch_length is None:
            return self._origin_epoch if step == self._origin_step else None
        return self._origin_epoch + self._batches_until(step) / self.epoch_length

    def step_at(self, epoch: float) -> int | None:
        """Return the first step at which `epoch` is reached, if that can be known."""
        ahead = epoch - self._origin_epoch
        if ahead <= 0:
            return self._origin_step
        if self.epoch_length is None:
            return None
        step = self._origin_step + ceil_steps(ahead * self.epoch_length)
        for skip in self._skips:
            step -= skip < step
        return step

    def get_state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "seconds": self.seconds,
            "epoch_length": self.epoch_length,
            "origin": [self._origin_step, self._origin_epoch],
            **({"skips": list(self._skips)} if self._skips else {}),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.step, self.seconds = state["step"], state["seconds"]
        self._origin_step, self._origin_epoch = state["origin"]
        self._skips = list(state.get("skips", ()))
        self.epoch_length = state["epoch_length"] or self.epoch_length

    def begin_fit(self, epoch_length: float | None) -> None:
        """Carry on from here, with epochs of the length that Keras expects."""
        self._move_origin(self.whole_epochs_or_more)
        self.epoch_length = epoch_length or None
        self._length_is_fixed = False

    def fix_epoch_length(self, steps: float) -> None:
        """Count epochs of this many steps, whatever Keras calls an epoch."""
        self.epoch_length = steps
        self._length_is_fixed = True

    def skip_to_epoch(self, epoch: int, steps_if_unknown: int = 0) -> None:
        """Follow `initial_epoch`. What has been trained stays counted, so never go back."""
        skipped = epoch - self.whole_epochs_or_more
        if skipped <= 0:
            return
        if self.epoch_length is None:
            self.step = max(self.step, steps_if_unknown)
        else:
            self.step += ceil_steps(skipped * self.epoch_length)
        self._move_origin(float(epoch))

    def advance(self, steps: int, seconds: float) -> None:
        """Count one execution."""
        self.step += steps
        self.seconds += seconds
        if self.outgrows_epoch(self.step):
            # Keras rounds `steps_per_epoch` up to whole executions on endless data.
            self.epoch_length = self._batches_until(self.step)

    def count_skip(self, step: int) -> None:
        """Count a batch that would have been this step, and now is left out."""
        self._skips.append(step)

    def outgrows_epoch(self, step: int) -> bool:
        """Return whether the epoch will have to be counted as longer, once this step is."""
        length = self.epoch_length
        return (
            length is not None and not self._length_is_fixed and self._batches_until(step) > length
        )

    def end_epoch(self, stopped: bool) -> None:
        """Count the end of one of Keras's epochs, which `stop_training` may have cut short."""
        self._skips = [min(skip, self.step) for skip in self._skips]  # A last batch too.
        steps = self._batches_until(self.step)
        if self._length_is_fixed or steps == 0:
            return
        if stopped and (self.epoch_length is None or steps < self.epoch_length):
            return
        if self.epoch_length is None:
            self.epoch_length = steps
        self._move_origin(self._origin_epoch + 1)

    def _batches_until(self, step: int) -> int:
        return step - self._origin_step + bisect.bisect_right(self._skips, step)

    def _move_origin(self, epoch: float) -> None:
        self._origin_step, self._skips = self.step, []
        self._origin_epoch = epoch


@dataclass(frozen=True)
class ProgressView:
    """How far training has come, as a callback sees it.

    Attributes:
        step: Batches trained so far, over all restarts.
        epoch: The same in epochs, fractional; None while the length of an epoch is unknown.
        seconds: Time spent training so far. Validation is left out.
    """

    step: int
    epoch: float | None
    seconds: float


@dataclass(frozen=True)
class Position:
    """A point between two executions.

    Attributes:
        epoch: The number of Keras's epoch, from 0.
        steps: How many of its steps have run.
        closed: Whether the epoch is over, its validation and its end hooks included.
        stopped: Whether a callback has ended training.
        logs: The numbers of the last execution or, once the epoch is closed, of the epoch.
        skipped: How many of its batches have been left out.
    """

    epoch: int = 0
    steps: int = 0
    closed: bool = False
    stopped: bool = False
    logs: dict[str, Any] = field(default_factory=dict)
    skipped: int = 0
