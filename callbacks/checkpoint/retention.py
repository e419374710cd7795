"""Which checkpoints to keep."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Mapping

from ..core.targets import best_first


@dataclass(frozen=True)
class Retention:
    """With neither number set, everything is kept. With either, so are the newest and the best."""

    keep_last: int | None = None
    keep_best: int | None = None

    def __bool__(self) -> bool:
        return self.keep_last is not None or self.keep_best is not None

    def kept(self, steps: Iterable[int], scores: Mapping[int, float], mode: str) -> set[int]:
        """Return the steps to keep. One without a score can be among the last, but not the best.

        With `keep_best` alone, all are kept until one has a score to go by.
        """
        ordered = sorted(steps)
        if not self or len(ordered) <= (self.keep_last or 1):
            return set(ordered)
        scored = [step for step in ordered if step in scores]
        ranking = best_first([scores[step] for step in scored], mode)
        if not ranking and self.keep_last is None:
            return set(ordered)
        best = [scored[position] for position in ranking[: self.keep_best or 1]]
        return {*ordered[-(self.keep_last or 1) :], *best}
