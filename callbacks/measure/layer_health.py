"""Reading a run's statistics by layer for signs of trouble. docs/diagnosing.md lists the rules."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np

from ..core.layer_stats import LayerStats

# A sign must hold in so many records in a row, which must lie so many steps apart.
_RECORDS, _STEPS = 3, 10
# A layer that is only dropped at random has weights that move, as one with weight decay has.
_RECORDS_IF_WEIGHTS_MOVE = 10
_VANISHING, _LAGGING_UPDATE, _RECOVERY = 1e-5, 1e-2, 2.0
_EXPLODING, _EXPLODING_OVER_WEIGHTS = 1e3, 10.0
_LARGE_UPDATE, _LARGE_BESIDE_GROWN_WEIGHTS = 0.5, 1e-2
_SMALL_UPDATE = 2e-6
# A layer whose first weights are smaller than this, on average, has begun at zero on purpose.
_ZERO_WEIGHT = 1e-4


class Finding(NamedTuple):
    """A kind of trouble, the layers that have it, and the line that tells the user."""

    kind: str
    layers: list[str]
    text: str


class _Streak:
    """For each layer: in how many records in a row a sign has held, and the first of those."""

    def __init__(self, layers: int) -> None:
        self.records, self.since, self.first = np.zeros((3, layers))

    def add(self, holds: Any, step: int, value: Any = 0.0) -> Any:
        """Take a record, and return for which layers the sign has now lasted."""
        begins = holds & (self.records == 0)
        self.since, self.first = (
            np.where(begins, step, self.since),
            np.where(begins, value, self.first),
        )
        self.records = (self.records + 1) * holds
        return (self.records >= _RECORDS) & (step - self.since >= _STEPS)


class LayerHealth:
    """Judges one call to `fit`.

    Args:
        first_norms: By layer, in the model's order: its weights' norm before training, and their
            number. A layer that was not built by then is missing.
    """

    def __init__(self, first_norms: Mapping[str, tuple[float, int]]) -> None:
        self._first_norms = dict(first_norms)
        self._has_moved = False
        self._rate: float | None = None
        self._names: Any = None

    def judge(
        self, step: int, stats: LayerStats, rate: float | None, may_warm_up: bool
    ) -> list[Finding]:
        """Return what is wrong as of a step.

        Args:
            step: The step.
            stats: Its statistics.
            rate: The learning rate of its update; None if it made none, or if that is not known.
            may_warm_up: Whether a rate that has been constant so far may yet be raised.
        """
        is_rising = None not in (rate, self._rate) and rate > self._rate  # type: ignore[operator]
        self._rate = self._rate if rate is None else rate
        # A step with no rate only accumulates its gradients, and one at a rate of 0 trains nothing.
        if not np.isfinite(stats[1:]).all() or not (stats.update_norm.any() or rate):
            return []
        if stats.names != self._names:
            self._begin(stats)
        # Behind a layer that began at zero, gradients stay tiny for as long as the rate is tiny.
        is_held_back = is_rising and bool(self._began_at_zero.any())
        with np.errstate(divide="ignore", invalid="ignore"):
            return [
                *(() if is_held_back else self._without_gradient(step, stats)),
                *(() if is_held_back else self._vanishing(step, stats)),
                *self._exploding(step, stats),
                *self._large_updates(step, stats),
                *self._small_updates(step, stats, is_rising or may_warm_up),
            ]

    def get_state(self) -> dict[str, Any]:
        return {"first_norms": list(self._first_norms.values()), "has_moved": self._has_moved}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Take the norms by their order, since another process may number its layers otherwise."""
        self._has_moved, saved = state["has_moved"], state["first_norms"]
        is_alike = len(saved) == len(self._first_norms)
        self._first_norms = dict(zip(self._first_norms, saved)) if is_alike else {}

    def _begin(self, stats: LayerStats) -> None:
        self._names, count = stats.names, len(stats.names)
        firsts = (self._first_norms.get(name, (0.0, 1)) for name in stats.names)
        norms, sizes = np.array(list(firsts), np.float64).T
        is_unknown = np.array([name not in self._first_norms for name in stats.names])
        self._first = np.where(is_unknown, stats.weight_norm, norms)
        self._began_at_zero = self._first < _ZERO_WEIGHT * np.sqrt(sizes)
        self._comes_and_goes = np.zeros(count, bool)
        self._dead, self._tiny, self._huge, self._large = (_Streak(count) for _ in range(4))
        self._small = _Streak(1)

    def _without_gradient(self, step: int, stats: LayerStats) -> Iterator[Finding]:
        streak, has_none = self._dead, stats.grad_norm == 0
        if has_none.all() and self._has_moved:
            return  # The batch is fitted, or its samples have no weight.
        self._comes_and_goes |= ~has_none & (streak.records > 0) & (streak.since > _STEPS)
        lasts = streak.add(has_none, step, stats.weight_norm) & ~self._comes_and_goes
        is_still = stats.weight_norm == streak.first
        if names := self._named(lasts & (is_still | (streak.records >= _RECORDS_IF_WEIGHTS_MOVE))):
            yield Finding(
                "no_gradient",
                names,
                f"no gradient reaches {_among(names[-1], names)}. Look for ReLUs that are "
                "never active, a stop_gradient, or an output that no loss uses. A lower learning "
                "rate or a leaky ReLU keeps units alive.",
            )

    def _vanishing(self, step: int, stats: LayerStats) -> Iterator[Finding]:
        gradient, moved = stats.grad_norm, np.nan_to_num(stats.update_norm / stats.weight_norm)
        # Adam makes full use of a small gradient, so the update must be small too.
        is_tiny = (gradient > 0) & (gradient < _VANISHING * gradient.max())
        is_tiny &= gradient < _VANISHING * stats.weight_norm
        is_tiny &= moved < _LAGGING_UPDATE * moved[~self._began_at_zero].max(initial=0.0)
        # A gradient that is growing, as behind a small scale, has not vanished.
        is_tiny &= (self._tiny.records == 0) | (gradient < _RECOVERY * self._tiny.first)
        if names := self._named(lasts := self._tiny.add(is_tiny, step, gradient)):
            at = int(np.where(lasts, gradient, np.inf).argmin())
            yield Finding(
                "vanishing",
                names,
                f"the gradient vanishes in {_among(stats.names[at], names)}: its norm "
                f"is {gradient[at]:.1e}, and that of {stats.names[gradient.argmax()]} is "
                f"{gradient.max():.1e}. Add residual connections or normalization, or use an "
                "activation that does not saturate.",
            )

    def _exploding(self, step: int, stats: LayerStats) -> Iterator[Finding]:
        gradient = stats.grad_norm
        alive = np.sort(gradient[gradient > 0])
        usual = alive[(len(alive) - 1) // 2] if len(alive) else 0.0
        is_huge = (gradient > _EXPLODING * usual) & ~self._began_at_zero
        is_huge &= gradient > _EXPLODING_OVER_WEIGHTS * np.maximum(self._first, stats.weight_norm)
        if names := self._named(lasts := self._huge.add(is_huge, step)):
            at = int((gradient * lasts).argmax())
            yield Finding(
                "exploding",
                names,
                f"the gradient explodes in {_among(stats.names[at], names)}: its norm "
                f"is {gradient[at]:.1e}, and the median layer's is {usual:.1e}. Normalize the "
                "layer's input, check its initializer, or set global_clipnorm.",
            )

    def _large_updates(self, step: int, stats: LayerStats) -> Iterator[Finding]:
        # Beside the first weights, since updates that are too large soon make the weights large.
        share = np.where(self._began_at_zero, 0.0, stats.update_norm / self._first)
        is_large = share > _LARGE_UPDATE
        is_large &= stats.update_norm > _LARGE_BESIDE_GROWN_WEIGHTS * stats.weight_norm
        if names := self._named(lasts := self._large.add(is_large, step)):
            at = int((share * lasts).argmax())
            yield Finding(
                "large_updates",
                names,
                f"updates are far too large in {_among(stats.names[at], names)}: one "
                f"step moves its weights by {share[at]:.2g} times their first norm, where about "
                "0.001 is usual. Lower the learning rate.",
            )

    def _small_updates(self, step: int, stats: LayerStats, may_rise: bool) -> Iterator[Finding]:
        """A run that has moved once is left alone, since its rate may have decayed on purpose."""
        share = np.where(self._began_at_zero, 0.0, stats.update_norm / stats.weight_norm)
        self._has_moved |= bool(share.max() >= _SMALL_UPDATE or self._began_at_zero.all())
        is_small = stats.grad_norm.any() and not (self._has_moved or may_rise)
        if self._small.add(np.array([is_small]), step)[0]:
            at = int(share.argmax())
            yield Finding(
                "small_updates",
                list(stats.names),
                f"updates are far too small in every layer: the largest, in {stats.names[at]}, "
                f"moves the weights by {share[at]:.1e} of their norm, where about 0.001 is usual. "
                "Raise the learning rate.",
            )

    def _named(self, chosen: Any) -> list[str]:
        return [self._names[at] for at in np.flatnonzero(chosen)]


def _among(worst: str, names: list[str]) -> str:
    others = len(names) - 1
    return f"{worst} (and {others:,} other layer{'s' * (others > 1)})" if others else worst
