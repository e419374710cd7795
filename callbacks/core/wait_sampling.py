"""Which executions to time for their wait for input, and what to assume of the others."""

from __future__ import annotations

from .readings import Ratio

# Timing costs some 25 microseconds a step and 400 an execution. It shows in executions this quick.
_QUICK_STEP_SECONDS = 0.002
_QUICK_EXECUTION_SECONDS = 0.005
# Leaving it out takes another graph, so executions must first have been quick for a while.
_CREDIT_TO_REST = 200
_ONE_TIMED_IN = 11  # A prime, so as not to keep step with a pipeline that stalls regularly.
_DECAY = 0.98


class WaitSampler:
    """Has every execution timed, or only a sample while they are quick on average."""

    def __init__(self) -> None:
        self._credit = 0.0
        self._untimed = 0
        self._steps = 1
        self._waited = Ratio()

    @property
    def wants_timing(self) -> bool:
        """Whether to time the next execution."""
        return self._credit <= _CREDIT_TO_REST or self._untimed + 1 >= _ONE_TIMED_IN

    def add_timed(self, seconds: float, steps: int, waited: float) -> None:
        self._untimed, self._steps = 0, steps
        before = self._waited
        self._waited = Ratio(before.total * _DECAY + waited, before.weight * _DECAY + seconds)
        self._count(seconds)

    def add_untimed(self, seconds: float) -> float | None:
        """Return the execution's wait, going by the share in the recent ones that were timed."""
        self._untimed += 1
        self._count(seconds)
        share = self._waited.value
        return None if share is None else share * seconds

    def _count(self, seconds: float) -> None:
        quick = _QUICK_EXECUTION_SECONDS + _QUICK_STEP_SECONDS * self._steps
        self._credit = min(max(self._credit + 1 - seconds / quick, 0), 1.1 * _CREDIT_TO_REST)
