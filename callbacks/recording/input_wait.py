"""Timing how long JAX's steps wait for their batches.

PyTorch's loop reads between executions, where the hooks time it. TensorFlow reads inside its graph.
"""

from __future__ import annotations

import time
from typing import Any, Iterator

INPUT_WAIT = "input_wait"


class InputTimer:
    """Stands in for the Python iterator that JAX's train function reads, and times each read.

    Attributes:
        seconds_reading: How long the train function has spent reading, over all its calls.
    """

    def __init__(self) -> None:
        self.seconds_reading = 0.0
        self._reads: list[float] = []
        self._iterator: Iterator[Any] = iter(())

    def watch(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the train function's arguments, with this timer in the iterator's place."""
        self._iterator, self._reads = arguments[-1], []
        return (*arguments[:-1], self) if hasattr(self._iterator, "__next__") else arguments

    def take(self) -> float | None:
        """Return the seconds that the last call waited for input, or None if they are unknown."""
        self._iterator = iter(())
        self.seconds_reading += sum(self._reads)
        # The device is idle during the first read. Later ones overlap its work by an unknown part.
        return self._reads[0] if len(self._reads) == 1 else None

    def __iter__(self) -> InputTimer:
        return self

    def __next__(self) -> Any:
        started = time.perf_counter()
        batch = next(self._iterator)
        self._reads.append(time.perf_counter() - started)
        return batch
