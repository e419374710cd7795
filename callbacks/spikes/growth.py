"""Which layer's gradient has grown most in a step that spikes."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from ..core.layer_stats import LayerStats

_RECORDS_COMPARED = 5


class Grown(NamedTuple):
    """A layer, and how many times its usual gradient norm it has."""

    layer: str
    factor: float

    def __str__(self) -> str:
        how = (
            f"{self.factor:,.3g} times its usual norm" if np.isfinite(self.factor) else "not finite"
        )
        return f"The gradient grew most in {self.layer}, where it is {how}"


class Growth:
    """Keeps the latest statistics by layer, and compares a step's with the median of those."""

    def __init__(self) -> None:
        self._recent: collections.deque[LayerStats] = collections.deque(maxlen=_RECORDS_COMPARED)

    def note(self, stats: LayerStats) -> None:
        if np.isfinite(stats.grad_norm).all():
            self._recent.append(stats)

    def greatest_in(self, stats: LayerStats) -> Grown | None:
        """Return None if no layer has grown, or if all gradients alike are not finite."""
        broken = np.flatnonzero(~np.isfinite(stats.grad_norm))
        if len(broken):
            # Gradients flow towards the input, so the last such layer is the first hit.
            is_local = len(broken) < len(stats.names)
            return Grown(stats.names[broken[-1]], np.inf) if is_local else None
        earlier = [each.grad_norm for each in self._recent if each.names == stats.names]
        if not earlier:
            return None
        usual = np.median(earlier, axis=0)
        factors = stats.grad_norm / np.where(usual > 0, usual, np.inf)
        at = int(factors.argmax())
        return Grown(stats.names[at], float(factors[at])) if factors[at] > 1 else None
