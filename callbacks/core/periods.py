"""When to act: periods in steps, epochs or seconds, and the triggers that follow them."""

from __future__ import annotations

import math
import numbers
import re
import time
from dataclasses import dataclass
from fractions import Fraction
from typing import Callable, Generic, Literal, TypeVar, Union

from .errors import BadInputError
from .progress import Progress, ceil_steps

Unit = Literal["steps", "epochs", "seconds"]

_UNITS: dict[str, tuple[Unit, int]] = {
    "": ("steps", 1),
    "ep": ("epochs", 1),
    "s": ("seconds", 1),
    "min": ("seconds", 60),
    "h": ("seconds", 3600),
}
_PERIOD = re.compile(r"([\d_./]+(?:e[-+]?\d+)?)\s*(ep|s|min|h|)")

Value = TypeVar("Value")


@dataclass(frozen=True)
class Period:
    """A length of training. An amount of 0 is never."""

    amount: float
    unit: Unit = "steps"

    @classmethod
    def parse(cls, value: PeriodLike, name: str = "period") -> Period:
        """Read a number of steps, or text such as `100`, `0.5ep`, `1/4ep`, `30s` or `10min`.

        Args:
            value: The period. None is never.
            name: What to call it in an error.
        """
        if isinstance(value, Period):
            return value
        if value is None:
            return cls(0)
        if isinstance(value, str):
            match = _PERIOD.fullmatch(value.strip().lower())
            if match:
                unit, scale = _UNITS[match[2]]
                try:
                    return cls(float(Fraction(match[1].replace("_", "")) * scale), unit)
                except (ValueError, ZeroDivisionError, OverflowError):
                    pass
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number and 0 <= float(value) < math.inf:
            return cls(float(value))
        raise BadInputError(
            f"{name} must be a number of steps (0 for never) or a length such as "
            f"'0.5ep', '30s' or '10min', not {value!r}."
        )

    def __bool__(self) -> bool:
        return self.amount > 0

    def __str__(self) -> str:
        suffix = {"steps": "", "epochs": "ep", "seconds": "s"}[self.unit]
        return f"{self.amount:.12g}{suffix}"


PeriodLike = Union[Period, float, str, None]


class Trigger:
    """Fires at phase + k * period for k = 0, 1, ..., but never at the point where it starts.

    It is asked once an execution, so it reports the multiples that have been reached or crossed
    since it was last asked. Each is worked out from k, so the trigger does not drift.
    """

    def __init__(
        self, period: Period, phase: float = 0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.period = period
        self._phase = phase
        self._clock = clock
        self._started_at = 0.0
        self._next = math.inf

    def check(self, progress: Progress) -> None:
        """Refuse a period that cannot be followed."""
        fractional = self.period.unit == "epochs" and self.period.amount % 1
        if fractional and progress.epoch_length is None:
            raise BadInputError(
                f"A period of {self.period} needs the length of an epoch, and this data has no "
                "known length. Use whole epochs, steps or seconds, or pass `steps_per_epoch`."
            )

    def start(self, progress: Progress) -> None:
        """Begin at the present position."""
        self._started_at = self._clock()
        self._move_past(progress, progress.step)

    def next_step(self, progress: Progress) -> int | None:
        """Return the step at which the trigger fires next, if that can be known."""
        if not self.period or self.period.unit == "seconds":
            return None
        if self.period.unit == "epochs":
            return progress.step_at(self._next)
        return ceil_steps(self._next)

    def reached(self, progress: Progress) -> list[int]:
        """Return the steps at which the trigger has come due since the last call, in order."""
        if self.period.unit == "seconds":
            if self._clock() - self._started_at < self._next:
                return []
            self._move_past(progress, progress.step)
            return [progress.step]
        steps = []
        step = self.next_step(progress)
        while step is not None and step <= progress.step:
            steps.append(step)
            self._move_past(progress, step)
            step = self.next_step(progress)
        return steps

    def steps_between(self, progress: Progress, after: int, last: int) -> list[int]:
        """Return the steps after one and up to another at which a period in steps or epochs ends.

        It may be asked about the same steps again, and does not go together with `reached`.
        """
        steps: list[int] = []
        while True:
            self._move_past(progress, steps[-1] if steps else after)
            step = self.next_step(progress)
            if step is None or not (steps[-1] if steps else after) < step <= last:
                return steps
            steps.append(step)

    def _move_past(self, progress: Progress, step: int) -> None:
        if not self.period:
            return
        if self.period.unit == "seconds":
            position = self._clock() - self._started_at
        elif self.period.unit == "steps":
            position = step + 1e-5
        else:
            epoch = progress.epoch_at(step)
            position = progress.whole_epochs_or_more if epoch is None else epoch
            position += 1e-5 / (progress.epoch_length or 1)
        passed = math.floor((position - self._phase) / self.period.amount) + 1
        self._next = self._phase + max(passed, 0) * self.period.amount


class Sampled(Generic[Value]):
    """Calls `read` four times a second at most, and gives its last answer in between."""

    _value: Value

    def __init__(self, read: Callable[[], Value], seconds: float = 0.25) -> None:
        self._read = read
        self._seconds = seconds
        self._read_at = -math.inf

    def __call__(self) -> Value:
        now = time.monotonic()
        if now - self._read_at >= self._seconds:
            self._value, self._read_at = self._read(), now
        return self._value
