"""Choosing which steps' losses a dashboard gets, so that it has every spike and no flood."""

from __future__ import annotations

import time
from typing import Any, Callable

import numpy as np

# W&B asks for under 1,000 rows a minute, and under 500,000 in a run.
_FIRST_POINTS, _POINTS_A_SECOND, _SECONDS_AT_THAT_RATE = 400.0, 5.0, 1000.0
_FEWEST_POINTS, _SPIKE_SPREADS = 4, 8.0
MOST_SPIKES = 100


class Budget:
    """How many points may be sent. The rate falls as a run grows long: a month has 45,000."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._points = clock, _FIRST_POINTS
        self._began = self._counted = clock()

    def available(self, is_last: bool) -> int:
        """Return how many points can be spent now. The run's last steps always get a few."""
        now = self._clock()
        rate = _POINTS_A_SECOND * min(1.0, _SECONDS_AT_THAT_RATE / max(now - self._began, 1.0))
        self._points = min(self._points + rate * (now - self._counted), _FIRST_POINTS)
        self._counted = now
        if self._points < _FEWEST_POINTS:
            return _FEWEST_POINTS if is_last else 0
        return int(self._points)

    def spend(self, points: int) -> None:
        self._points -= points


def outline(values: Any, points: int) -> Any:
    """Return the positions of about that many values, and of up to `MOST_SPIKES` spikes.

    Those are the last, and each stretch's lowest, highest, and first that is not finite.
    """
    if len(values) <= points:
        return np.arange(len(values))
    finite = np.isfinite(values)
    kept = [len(values) - 1]
    stretches = np.array_split(np.arange(len(values)), max(points // 2, 1))
    heights = np.zeros(len(values))
    for stretch in stretches:
        known = stretch[finite[stretch]]
        kept += stretch[~finite[stretch]][:1].tolist()
        if len(known):
            part = values[known]
            kept += [known[part.argmin()], known[part.argmax()]]
            median = np.median(part)
            spread = max(1.5 * np.median(abs(part - median)), 1e-3 * abs(median), 1e-30)
            heights[known] = (part - median) / spread
    highest = np.argsort(-heights)[:MOST_SPIKES]
    return np.unique([*kept, *highest[heights[highest] > _SPIKE_SPREADS]])
