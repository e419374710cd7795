"""Timing how long steps wait for their batches."""

from __future__ import annotations

import time
from typing import Any, Callable, Iterator

from .patches import Patches
from .stack import BACKEND, IS_KERAS_2

INPUT_WAIT = "input_wait"

# Keras 3 passes each step through this method, outside the part that XLA compiles.
STEP_WRAPPER = "_autoconvert_optionals"


class InputTimer:
    """Measures nothing. Its subclasses time the reads of a train function's iterator.

    Attributes:
        switches_graph: Whether the arguments from `watch` make the function compile again.
    """

    switches_graph = False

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


def around_step(model: Any, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a train function of our own: wrap its step as Keras does, so that it can be timed."""
    wrapper = getattr(model, STEP_WRAPPER, None)
    return step if wrapper is None else wrapper(step)
