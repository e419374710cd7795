"""Learning-rate schedules."""

from __future__ import annotations

import math
from typing import Any

import keras
from keras import ops

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.periods import Period
from ...callbacks.core.progress import ceil_steps
from .config import ScheduleConfig


class WarmupSchedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """Rises in a line to `peak` at the last warm-up step, then stays there or falls as a cosine.

    Unlike Keras's own warm-up, it does not waste the first step on a rate of 0.
    """

    def __init__(self, peak: float, warmup_steps: int, total_steps: int, cosine: bool) -> None:
        self.peak = peak
        self.warmup_steps = warmup_steps
        self.total_steps = total_steps
        self.cosine = cosine

    def __call__(self, steps_done: Any) -> Any:
        done = ops.cast(steps_done, "float32")
        rate = self.peak * ops.minimum((done + 1) / max(self.warmup_steps, 1), 1.0)
        if not self.cosine:
            return rate
        falling = (done - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1)
        return rate * 0.5 * (1 + ops.cos(math.pi * ops.clip(falling, 0.0, 1.0)))

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))


def build_schedule(
    config: ScheduleConfig, peak: float, steps_per_epoch: int, epochs: int
) -> WarmupSchedule | float:
    warmup = Period.parse(config.warmup)
    warmup_steps = ceil_steps(warmup.amount * (steps_per_epoch if warmup.unit == "epochs" else 1))
    total_steps = steps_per_epoch * epochs
    if warmup_steps > total_steps:
        raise BadInputError(
            f"schedule.warmup is {warmup_steps} steps, and the whole run only {total_steps}."
        )
    if config.name == "constant" and not warmup_steps:
        return peak
    return WarmupSchedule(peak, warmup_steps, total_steps, cosine=config.name == "cosine")
