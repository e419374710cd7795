"""Tapes keep the batches that the train function is given, so that it can be run on them again."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterator, Sequence

from ..backends import device
from ..compat.patches import Patches
from ..compat.version import keras

# These ask a probe for a tape, and tell it that Keras groups the batches of an execution.
TAPE, SUPER_BATCHES = "tape", "super_batches"


class Tape:
    """PyTorch's tape, whose train function is given a list. The other tapes derive from it."""

    def __init__(self) -> None:
        self._batches: list[Any] = []

    def prepare(self, model: Any, patches: Patches) -> None:
        """Patch the model while its train function is being made."""

    def recording(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the train function's arguments, in a form whose batches are kept."""
        self._batches += cloned(arguments[0])
        return arguments

    def take(self, lengths: Sequence[int]) -> list[Sequence[Any]]:
        """Remove all that is kept, and return the batches of executions of these lengths."""
        batches, self._batches = iter(self._batches), []
        return [list(itertools.islice(batches, length)) for length in lengths]

    def clear(self) -> Sequence[Any]:
        """Drop all that is kept. Return a sequence that ends with the last batch, if any."""
        last, self._batches = self._batches[-1:], []
        return last

    def close(self) -> None:
        """The call to `fit` is over."""
        self.clear()

    def read_one(self, batches: Iterator[Any]) -> list[Any]:
        """Return the next batch of Keras's iterator, or none at its end."""
        return list(itertools.islice(batches, 1))

    def run(self, function: Callable[..., Any], batches: Sequence[Any]) -> Any:
        """Train the model on one execution's batches, keep none of them, and return the logs."""
        return function(cloned(batches))

    def on_host(self, batch: Any) -> list[Any]:
        """Return this worker's parts of a batch, one for each replica, as NumPy arrays."""
        return [_each_tensor(device.view, batch)]

    def bytes_of(self, batch: Any) -> int:
        return sum(map(device.bytes_of, keras.tree.flatten(batch)))


def cloned(batches: Sequence[Any]) -> list[Any]:
    """Copy a batch: an input may reuse the batch's memory, and a step may write to its batch."""
    return [
        type(batch)(part.clone() for part in batch)
        if type(batch) in (tuple, list) and all(map(device.is_tensor, batch))  # Far quicker.
        else _each_tensor(lambda tensor: tensor.clone(), batch)
        for batch in batches
    ]


def _each_tensor(function: Callable[[Any], Any], batch: Any) -> Any:
    return keras.tree.map_structure(lambda e: function(e) if device.is_tensor(e) else e, batch)
