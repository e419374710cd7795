"""How many batches may be skipped before the spikes count as something else than bad batches."""

from __future__ import annotations

from typing import Any, Mapping

_GOOD_STEPS_FOR_A_TRY = 4
STEPS_FOR_A_FINITE_SKIP = 100
_SPARE_FINITE_SKIPS = 5


class SkipBudget:
    """Counts the skips. Steps earn them back: quickly after a burst, and slowly in the long run.

    Args:
        most_tries: How many batches may be skipped in quick succession.

    Attributes:
        last_spike: The step of the latest spike.
        skips: How many batches the run has skipped.
        skips_finite_spikes: False once finite spikes have kept coming.
    """

    def __init__(self, most_tries: int) -> None:
        self.most_tries = most_tries
        self.last_spike: int | None = None
        self.skips = self._skips_of_last_step = 0
        self.skips_finite_spikes = True
        self._tries = self._finite_skips = 0.0

    def is_in_a_burst(self, step: int) -> bool:
        """Return whether one more skip at this step would be too many in quick succession."""
        return self._repaid(self._tries, step, _GOOD_STEPS_FOR_A_TRY) + 1 > self.most_tries

    def is_used_up(self, step: int) -> bool:
        """Return whether one more finite skip would be more than a small share of the steps."""
        owed = self._repaid(self._finite_skips, step, STEPS_FOR_A_FINITE_SKIP)
        return owed + 1 > self.most_tries + _SPARE_FINITE_SKIPS

    def attempt_at(self, step: int) -> int:
        """Return which of the batches that are tried as a step the present one is, from 1."""
        return self._skips_of_last_step + 1 if step == self.last_spike else 1

    def count_skip(self, step: int, is_finite: bool) -> None:
        self._tries = self._repaid(self._tries, step, _GOOD_STEPS_FOR_A_TRY) + 1
        owed = self._repaid(self._finite_skips, step, STEPS_FOR_A_FINITE_SKIP)
        self._finite_skips, self._skips_of_last_step = owed + is_finite, self.attempt_at(step)
        self.last_spike, self.skips = step, self.skips + 1

    def forgive_the_burst(self) -> None:
        """The latest skips were of a new level of the loss, and say nothing about later ones."""
        self._tries, self._finite_skips = 0.0, max(self._finite_skips - self._tries, 0.0)

    def get_state(self) -> dict[str, Any]:
        return {
            "last_spike": self.last_spike,
            "tries": self._tries,
            "skips": self.skips,
            "skips_of_last_step": self._skips_of_last_step,
            "finite_skips": self._finite_skips if self.skips_finite_spikes else None,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.last_spike, self._tries = state["last_spike"], state["tries"]
        self.skips, self._skips_of_last_step = state["skips"], state["skips_of_last_step"]
        finite = state.get("finite_skips", 0.0)
        self._finite_skips, self.skips_finite_spikes = finite or 0.0, finite is not None

    def _repaid(self, owed: float, step: int, steps_for_one: int) -> float:
        since = 0 if self.last_spike is None else step - self.last_spike
        return max(owed - since / steps_for_one, 0.0)
