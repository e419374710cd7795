"""Judging checkpoints by a metric: the best one, and how soon a target was reached."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any, Iterable, Mapping, NamedTuple, Tuple

from .errors import BadInputError

# An epoch, and the metric's value there.
Result = Tuple[float, float]

# These describe all evaluations so far, not one, so they never take the `val_` prefix.
TARGET_RESULTS: tuple[str, ...] = ("optimization_metric", "epoch_to_target")


def check_mode(mode: str) -> str:
    """Return `mode` if it is "max" or "min"."""
    if mode not in ("max", "min"):
        raise BadInputError(f"The mode must be 'max' or 'min', not {mode!r}.")
    return mode


def best_first(values: Iterable[float], mode: str) -> list[int]:
    """Return the positions of the finite values, from best to worst. The earlier wins a tie."""
    sign = -1 if mode == "max" else 1
    return [
        position
        for _, position in sorted(
            (sign * value, position)
            for position, value in enumerate(values)
            if math.isfinite(value)
        )
    ]


@dataclass(frozen=True)
class Target:
    """A value that a metric should reach: at least it for "max", at most it for "min"."""

    value: float
    mode: str = "max"
    tolerance: float = 0.02

    def __post_init__(self) -> None:
        check_mode(self.mode)
        if not isinstance(self.value, numbers.Real) or not math.isfinite(self.value):
            raise BadInputError(f"The target must be a finite number, not {self.value!r}.")
        if not self.tolerance > 0:
            raise BadInputError(f"The tolerance must be above 0, not {self.tolerance!r}.")

    def shortfall(self, value: float) -> float:
        """Return how far `value` falls short; 0 if it reaches the target."""
        if math.isnan(value):
            return math.inf
        # Metrics are float32, in which 90 right out of 100 is 0.89999998.
        if math.isclose(value, self.value, rel_tol=2e-7):
            return 0.0
        return max(0.0, self.value - value if self.mode == "max" else value - self.value)

    def first_reached(self, results: Iterable[Result]) -> float | None:
        """Return the least epoch whose value reaches the target."""
        return min((epoch for epoch, value in results if not self.shortfall(value)), default=None)

    def score(self, results: Iterable[Result]) -> float | None:
        """Return the optimization metric: high for coming close to the target early."""
        return max(
            (self._closeness(value) / epoch for epoch, value in results if epoch > 0), default=None
        )

    def deciding(self, results: list[Result]) -> list[Result]:
        """Return the results, two at most, that decide `first_reached` and `score`."""
        reaching = sorted(each for each in results if not self.shortfall(each[1]))
        trained = [each for each in results if each[0] > 0]
        return reaching[:1] + sorted(trained, key=lambda each: self.score([each]) or 0.0)[-1:]

    def _closeness(self, value: float) -> float:
        distance = self.shortfall(value) / self.tolerance
        return math.exp(-0.5 * distance * distance)


class Criterion(NamedTuple):
    """What judges checkpoints.

    Attributes:
        metric: The metric's name, without `val_`.
        mode: "max" or "min".
        target: The value that the metric should reach, if any.
        part: The field of a checkpoint's row that holds the metric: `metrics` or `training`.
    """

    metric: str
    mode: str
    target: Target | None = None
    part: str = "metrics"

    def value_in(self, row: Mapping[str, Any]) -> float | None:
        """Return a row's value of the metric, or None if the row has no number for it."""
        try:
            return float(row[self.part][self.metric])
        except (KeyError, TypeError, ValueError):
            return None
