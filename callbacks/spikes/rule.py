"""The rule that says which steps are spikes. It needs no Keras, no files and no clock."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

# The limit is worked out anew after this many values, and first after the first of them.
_REFRESH_STEPS = 10
# A spike that comes within this many steps of the last belongs to the same incident.
STEPS_BETWEEN_INCIDENTS = 10
# A spread that has been measured on fewer values than this is widened.
_ENOUGH_VALUES = 32
_TIMES_RECENT_HIGHEST = 4.0
_LARGEST_EXPONENT = 700.0


class Rule(NamedTuple):
    """The settings for one key.

    Attributes:
        factor: By how many spreads a value must exceed the median.
        window: Of how many steps the median and the spread are taken.
        least_rise: By how many times its own size the median must be exceeded, at least.
        times_top: A value this many times as high as any baseline so far is no heavy tail.
    """

    factor: float
    window: int
    least_rise: float = 0.25
    times_top: float = 1.0

    def for_gradients(self) -> Rule:
        """Return the rule for a gradient norm, which is noisier and may grow as training goes."""
        return self._replace(least_rise=4.0, times_top=10.0)


class Limit(NamedTuple):
    """What the next values are judged by.

    Attributes:
        expected: The median of the recent values.
        rise: By how much a value may exceed it.
        top: The highest 90th percentile that any window has had.
    """

    expected: float
    rise: float
    top: float


def limit_for(recent: Sequence[float], top: float, rule: Rule) -> Limit:
    """Return the limit that follows from the recent values.

    The spread is the distance from their median to their 90th percentile. A spike is `factor`
    spreads above the median, on a linear scale and also on a logarithmic one. The latter keeps the
    rule quiet where the loss is near zero, and one wrong sample multiplies it. It is not asked of
    a value that is far above all recent ones, and as high as the run has ever been.
    """
    ordered, count = sorted(recent), len(recent)
    median, high = ordered[count // 2], ordered[count * 9 // 10]
    factor, top = rule.factor * max(1.0, _ENOUGH_VALUES / count), max(top, high)
    rise = max(factor * (high - median), rule.least_rise * abs(median))
    if ordered[0] >= 0:
        by_ratio = max(rule.times_top * top, _TIMES_RECENT_HIGHEST * ordered[-1])
        if median > 0:
            exponent = min(factor * math.log(high / median), _LARGEST_EXPONENT)
            by_ratio = min(by_ratio, median * math.exp(exponent))
        rise = max(rise, by_ratio - median)
    return Limit(median, rise, top)


class Spike(NamedTuple):
    """A value that is too high, or is not finite.

    Attributes:
        at: Its place among the values that were judged together.
        limit: What it was judged by; None in the first steps, where only finiteness counts.
    """

    at: int
    value: float
    limit: Limit | None


class Baseline:
    """Judges one key's values, each by those before it. How they are grouped makes no difference.

    Spikes stay out of the baseline, unless they go on and so are the new level.
    """

    def __init__(self, rule: Rule) -> None:
        self.limit: Limit | None = None
        self._rule = rule
        self._recent: list[float] = []
        self._until_refresh = _REFRESH_STEPS
        self._in_a_row = 0
        self._largest_batch = 0.0

    def judge(self, values: Sequence[float | None], samples: Sequence[float]) -> list[Spike]:
        """Take in the next steps' values, and return the spikes among them.

        Args:
            values: One for each step; None where it has none.
            samples: The size of each step's batch. A smaller batch is allowed more noise.
        """
        spikes, start = [], 0
        while start < len(values):
            part: Any = values[start : start + self._until_refresh]
            if self._are_ordinary(part):
                self._take(part, max(samples[start : start + len(part)]))
            else:
                for at, value in enumerate(part, start):
                    if value is not None and (spike := self._judge_one(at, value, samples[at])):
                        spikes.append(spike)
            start += len(part)
        return spikes

    def get_state(self) -> dict[str, Any]:
        return {
            "recent": list(self._recent),
            "limit": self.limit and list(self.limit),
            "counts": [self._until_refresh, self._in_a_row, self._largest_batch],
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._recent = list(state["recent"])
        self.limit = state["limit"] and Limit(*state["limit"])
        self._until_refresh, self._in_a_row, self._largest_batch = state["counts"]

    def _are_ordinary(self, values: Sequence[float]) -> bool:
        """A quick test for a few values at once, which nearly all of them pass."""
        limit = self.limit
        try:
            is_finite = math.isfinite(sum(values))
        except TypeError:
            return False
        return is_finite and (limit is None or max(values) <= limit.expected + limit.rise)

    def _judge_one(self, at: int, value: float, samples: float) -> Spike | None:
        limit = self.limit
        if not math.isfinite(value):
            return Spike(at, value, limit)
        noise = math.sqrt(max(self._largest_batch / samples, 1.0)) if samples > 0 else 1.0
        if limit is None or value <= limit.expected + limit.rise * noise:
            self._take([value], samples)
            return None
        in_a_row = self._in_a_row + 1
        if in_a_row > _REFRESH_STEPS:
            self._take([value], samples)
        self._in_a_row = in_a_row
        return Spike(at, value, limit)

    def _take(self, values: Sequence[float], largest_batch: float) -> None:
        self._recent += values
        self._in_a_row, self._largest_batch = 0, max(self._largest_batch, largest_batch)
        self._until_refresh -= len(values)
        if not self._until_refresh:
            del self._recent[: -self._rule.window]
            top = 0.0 if self.limit is None else self.limit.top
            self.limit = limit_for(self._recent, top, self._rule)
            self._until_refresh = _REFRESH_STEPS


class WeightAllowance:
    """Lets a step's values be higher if its batch has a heavy sample, as of a rare class.

    A batch's leverage is its heaviest weight over its usual weight. So weights that have all been
    multiplied, as by a fault in the data, earn no allowance.
    """

    def __init__(self, window: int, recent: Sequence[float] = ()) -> None:
        self.recent = list(recent)
        self._window = window

    def factors(self, leverages: Sequence[float | None]) -> list[float]:
        """Take in the next steps' leverages. Return by how many times each step may be higher."""
        factors = []
        for each in leverages:
            leverage = max(each, 1.0) if each is not None and math.isfinite(each) else 1.0
            self.recent = [*self.recent[1 - self._window :], leverage]
            factors.append(max(leverage / sorted(self.recent)[(len(self.recent) - 1) // 2], 1.0))
        return factors
