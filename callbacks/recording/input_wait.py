"""Timing how long steps wait for their batches."""

from __future__ import annotations

import time
from typing import Any, Iterator

from ..compat.patches import Patches
from ..compat.version import BACKEND, IS_KERAS_2
from ..core.readings import Ratio

INPUT_WAIT = "input_wait"

# Timing costs some 25 microseconds a step and 400 an execution. It shows in executions this quick.
_QUICK_STEP_SECONDS = 0.002
_QUICK_EXECUTION_SECONDS = 0.02
# Leaving it out takes another graph, so executions must first have been quick for a while.
_CREDIT_TO_REST = 200
# The margin lets a hiccup of about 0.13 s pass. Anything slower brings back the timing of each.
_MOST_CREDIT = _CREDIT_TO_REST + 6
_ONE_TIMED_IN = 31  # A prime, so as not to keep step with a pipeline that stalls regularly.
_DECAY = 0.98


class InputTimer:
    """Times the reads of a train function's iterator. This base class measures nothing.

    Attributes:
        switches_graph: Whether the arguments from `watch` make the function compile again.
        seconds_reading: How long the function itself has spent reading in Python, in all.
    """

    switches_graph = False
    seconds_reading = 0.0

    def prepare(self, model: Any, patches: Patches) -> None:
        """Patch the model while its train function is being made."""

    def watch(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the arguments of a call to the train function, with its iterator timed."""
        return arguments

    def take(self) -> float | None:
        """Return the seconds waited in the last call, or None if they are not known."""
        return None


class _PythonTimer(InputTimer):
    """For JAX, whose train function reads a Python iterator."""

    def __init__(self) -> None:
        self._reads: list[float] = []
        self._iterator: Iterator[Any] = iter(())

    def watch(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        self._iterator, self._reads = arguments[-1], []
        return (*arguments[:-1], self) if hasattr(self._iterator, "__next__") else arguments

    def take(self) -> float | None:
        self._iterator = iter(())
        self.seconds_reading += sum(self._reads)
        # The device is idle during the first read. Later ones overlap its work by an unknown part.
        return self._reads[0] if len(self._reads) == 1 else None

    def __iter__(self) -> _PythonTimer:
        return self

    def __next__(self) -> Any:
        started = time.perf_counter()
        batch = next(self._iterator)
        self._reads.append(time.perf_counter() - started)
        return batch


def input_timer(model: Any, steps_per_execution: int) -> InputTimer:
    """Return the timer that suits this stack. On PyTorch the reads lie between executions."""
    if BACKEND == "jax":
        return _PythonTimer()
    if BACKEND == "tensorflow" and not IS_KERAS_2:
        from .input_wait_tensorflow import DatasetTimer

        return DatasetTimer(steps_per_execution)
    return InputTimer()


class WaitSampler:
    """Decides which executions to time: all of them, or only a sample while they are quick."""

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
        self._credit = min(max(self._credit + 1 - seconds / quick, 0), _MOST_CREDIT)
