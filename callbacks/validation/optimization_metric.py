"""One number by which a hyperparameter search can rank runs."""

from __future__ import annotations

from .target import TargetCallback


class OptimizationMetricCallback(TargetCallback):
    """Logs `optimization_metric`, which is high for coming close to the target early.

    It is the greatest, over evaluations with epoch > 0, of
    `exp(-0.5 * (shortfall / tolerance) ** 2) / epoch`, where the shortfall is how far the value
    falls short of the target, or 0.

    Args:
        target_field: The metric.
        target_value: The value that it should reach.
        mode: "max" if higher is better, else "min".
        tolerance: The shortfall that costs a checkpoint 39% of its score.
    """

    provides = ("optimization_metric",)

    @property
    def optimization_metric(self) -> float | None:
        """The result so far; None before the first evaluation with an epoch above 0."""
        return self._result()

    def _result(self) -> float | None:
        return self._target.score(self._results)
