"""Adding up where the wall time of a run's calls to `fit` goes."""

from __future__ import annotations

import collections
import contextlib
import time
from typing import Iterator, Mapping

from ..compat.callback_lists import ListWatch
from ..core.executions import Execution


class TimeSpent:
    """The seconds of one call, by activity. Steps get the time that the others leave.

    | Activity | Time spent |
    |---|---|
    | `compilation` | In executions that compile |
    | `input` | With no step running, waiting for a batch |
    | `validation` | In the validations of `fit` |
    | `sweep` | With training paused, validating saved checkpoints |
    | `checkpoints` | With training paused, saving |
    | `rollbacks` | Taking steps back after a spike |
    | `restarts` | Finding and restoring a checkpoint |
    | `callbacks` | Otherwise in the batch and epoch hooks |
    """

    def __init__(self, watch: ListWatch) -> None:
        self._watch = watch
        self._began = time.perf_counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._named_in_hooks = 0.0
        self._is_timing = False

    @property
    def in_hooks(self) -> float:
        """All the seconds in the batch and epoch hooks of training."""
        return self._watch.seconds

    @property
    def in_executions(self) -> float:
        """All the seconds in training's executions, and in waiting for their values."""
        return self._watch.execution_seconds

    def add(self, activity: str, seconds: float) -> None:
        if not self._is_timing:  # What happens within an activity is part of it.
            self._seconds[activity] += seconds

    @contextlib.contextmanager
    def on(self, activity: str) -> Iterator[None]:
        """Count a block's time for an activity, and so not for the hook that it is in."""
        was_timing, self._is_timing, started = self._is_timing, True, time.perf_counter()
        try:
            yield
        finally:
            self._is_timing, seconds = was_timing, time.perf_counter() - started
            self.add(activity, seconds)
            if not was_timing and self._watch.is_timing:
                self._named_in_hooks += seconds

    def count(self, execution: Execution) -> None:
        if execution.compiled:
            self.add("compilation", execution.seconds)
        elif execution.input_seconds:
            self.add("input", execution.input_seconds)

    def totals(self, earlier: Mapping[str, float]) -> dict[str, float]:
        """Return the seconds so far, added to those of earlier calls."""
        own = dict(self._seconds)
        own["callbacks"] = max(self.in_hooks - self._named_in_hooks, 0.0)
        own["steps"] = max(time.perf_counter() - self._began - sum(own.values()), 0.0)
        return {key: earlier.get(key, 0.0) + own.get(key, 0.0) for key in {**earlier, **own}}
