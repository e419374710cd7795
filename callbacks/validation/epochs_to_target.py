"""How soon the target was reached."""

from __future__ import annotations

from .target import TargetCallback


class EpochsToTargetCallback(TargetCallback):
    """Logs `epoch_to_target`: the least epoch whose evaluation reaches the target.

    Args:
        target_field: The metric.
        target_value: The value that it should reach.
        mode: "max" if higher is better, else "min".
    """

    provides = ("epoch_to_target",)

    def __init__(self, target_field: str, target_value: float, *, mode: str = "max") -> None:
        super().__init__(target_field, target_value, mode=mode)

    @property
    def epoch_to_target(self) -> float | None:
        """The result so far; None while no evaluation has reached the target."""
        return self._result()

    def _result(self) -> float | None:
        return self._target.first_reached(self._results)
