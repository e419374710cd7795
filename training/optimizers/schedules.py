"""Learning-rate schedules."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import keras
from keras import ops

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.periods import Period
from ...callbacks.core.progress import ceil_steps
from .config import ScheduleConfig


@keras.saving.register_keras_serializable("fitrig")
@dataclasses.dataclass(eq=False)
class WarmupSchedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """Rises in a line to `peak` at the last warm-up step, and then follows its shape.

    Unlike Keras's own warm-up, it does not waste the first step on a rate of 0. All lengths are in
    steps, and the other fields are those of the `schedule` section.
    """

    shape: str
    peak: float
    warmup_steps: int
    total_steps: int
    final_share: float
    power: float
    boundaries: list[int]
    factor: float

    def __call__(self, steps_done: Any) -> Any:
        done = ops.cast(steps_done, "float32")
        rate = self.peak * ops.minimum((done + 1) / max(self.warmup_steps, 1), 1.0)
        for boundary in self.boundaries:
            rate *= ops.where(done >= boundary, self.factor, 1.0)
        if self.shape in ("constant", "stepped"):
            return rate
        falling = (done - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1)
        falling = ops.clip(falling, 0.0, 1.0)
        is_cosine = self.shape == "cosine"
        left = 0.5 * (1 + ops.cos(math.pi * falling)) if is_cosine else (1 - falling) ** self.power
        return rate * (
            self.final_share + (1 - self.final_share) * left if self.final_share else left
        )

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def build_schedule(
    config: ScheduleConfig, peak: float, steps_per_epoch: int, epochs: int
) -> WarmupSchedule | float:
    def in_steps(length: int | str) -> int:
        period = Period.parse(length)
        return ceil_steps(period.amount * (steps_per_epoch if period.unit == "epochs" else 1))

    warmup_steps, total_steps = in_steps(config.warmup), steps_per_epoch * epochs
    if warmup_steps > total_steps:
        raise BadInputError(
            f"schedule.warmup is {warmup_steps} steps, and the whole run only {total_steps}."
        )
    if config.name == "constant" and not warmup_steps:
        return peak
    return WarmupSchedule(
        config.name,
        peak,
        warmup_steps,
        total_steps,
        config.final_share,
        config.power,
        list(map(in_steps, config.boundaries)),
        config.factor,
    )
