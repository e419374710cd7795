"""What one execution measured for one key, in a form that can be cut and merged exactly."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Sequence


class Reading:
    """A value that is reported as it stands, such as the learning rate or an AUC.

    A reading holds one entry for each step of its execution, or a single entry for all of them.

    Attributes:
        logged: What stood in Keras's logs under this key when the reading was taken. If a later
            callback has put something else there, the reading no longer applies.
    """

    __slots__ = ("logged", "values")

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self.logged: Any = None

    def overall(self) -> float:
        """Return the value of the whole execution."""
        return self.values[-1]

    def per_step(self) -> Sequence[float | None]:
        """Return the value of each entry."""
        return self.values

    def scale(self, factor: float) -> None:
        """Multiply the reading."""
        self.values = [value * factor for value in self.values]

    def merge(self, earlier: Any, start: int, stop: int, steps: int) -> Any:
        """Return a window's state after steps `start` to `stop` of `steps` are added to it."""
        return self.values[stop - 1 if len(self.values) == steps else -1]


class Once(Reading):
    """A value that belongs in one row only, however the execution is cut."""

    __slots__ = ()

    def merge(self, earlier: Any, start: int, stop: int, steps: int) -> Any:
        return self.values[0] if start == 0 else earlier


class Peak(Reading):
    """A value of which a window reports the greatest. A NaN is greater than any number."""

    __slots__ = ()

    def overall(self) -> float:
        return _greatest(self.values)

    def merge(self, earlier: Any, start: int, stop: int, steps: int) -> Any:
        values = self.values[start:stop] if len(self.values) == steps else self.values
        return _greatest([*values, earlier] if isinstance(earlier, float) else values)


class Total(Reading):
    """A value of which a window reports the sum."""

    __slots__ = ()

    def overall(self) -> float:
        return sum(self.values)

    def merge(self, earlier: Any, start: int, stop: int, steps: int) -> Any:
        is_by_step = len(self.values) == steps
        values = (
            self.values[start:stop] if is_by_step else [self.values[0] * (stop - start) / steps]
        )
        return functools.reduce(operator.add, values, earlier or 0)


class Ratio:
    """A total and a weight, kept apart so that means and rates merge exactly."""

    __slots__ = ("total", "weight")

    def __init__(self, total: float = 0.0, weight: float = 0.0) -> None:
        self.total = total
        self.weight = weight

    def add(self, total: float, weight: float) -> None:
        self.total += total
        self.weight += weight

    @property
    def value(self) -> float | None:
        """The total over the weight, or None while nothing has been weighed."""
        return self.total / self.weight if self.weight else None


class Mean(Reading):
    """Totals over weights: a loss over its samples, or samples over seconds."""

    __slots__ = ("weights",)

    def __init__(self, totals: Sequence[float], weights: Sequence[float]) -> None:
        super().__init__(totals)
        self.weights = weights

    @classmethod
    def of(cls, values: Sequence[float], weights: Sequence[float]) -> Mean:
        """Return the weighted mean of values."""
        return cls([value * weight for value, weight in zip(values, weights)], weights)

    def overall(self) -> float:
        weight = sum(self.weights)
        return sum(self.values) / weight if weight else math.nan

    def per_step(self) -> Sequence[float | None]:
        return [
            total / weight if weight else None for total, weight in zip(self.values, self.weights)
        ]

    def merge(self, earlier: Any, start: int, stop: int, steps: int) -> Any:
        ratio = earlier if isinstance(earlier, Ratio) else Ratio()
        if len(self.values) == 1:
            share = (stop - start) / steps
            ratio.total += self.values[0] * share
            ratio.weight += self.weights[0] * share
        else:
            # One by one, so that the rounding is the same however the steps are grouped.
            ratio.total = functools.reduce(operator.add, self.values[start:stop], ratio.total)
            ratio.weight = functools.reduce(operator.add, self.weights[start:stop], ratio.weight)
        return ratio


def _greatest(values: Sequence[float]) -> float:
    total = sum(values)
    if total != total and any(value != value for value in values):
        return math.nan
    return max(values)
