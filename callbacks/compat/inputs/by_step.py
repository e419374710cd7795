"""Batches that are a function of how many have been read, as `fitrig.training` makes them."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping

from ...core.progress import Position
from .source import Source


class BatchesByStep(Source):
    """An input that can begin at any batch. So no `Reader` records it, and a resume only seeks.

    Args:
        function: Is given how many batches have been read, and returns the batches that follow.
        steps_per_epoch: How many batches an epoch reads.
        identity: What must be the same in a resumed run, by name.
        data: The arrays or the data set from which the batches come, if they are known.
        indices_of: Is given how many batches precede one, and returns that batch's samples.

    Attributes:
        first_batch: The index of the batch at which the call to `fit` begins.
    """

    def __init__(
        self,
        function: Callable[[int], Iterable[Any]],
        steps_per_epoch: int,
        identity: Mapping[str, Any] | None = None,
        indices_of: Callable[[int], Any] | None = None,
        data: Any = None,
    ) -> None:
        self.data = data
        self.function = function
        self.steps_per_epoch = steps_per_epoch
        self.first_batch = 0
        self._identity = dict(identity or {})
        self._indices_of = indices_of

    def seek(self, position: Position) -> None:
        in_epoch = self.steps_per_epoch if position.closed else position.steps + position.skipped
        self.first_batch = position.epoch * self.steps_per_epoch + in_epoch

    def identity(self) -> dict[str, Any]:
        return self._identity

    def place_of(self, index: int) -> dict[str, Any]:
        return {} if self._indices_of is None else {"indices": self._indices_of(index)}


def batches_by_step_in(x: Any) -> BatchesByStep | None:
    """Return the source behind an input of `fit`, if the input is an adapter of such batches."""
    source = getattr(x, "__dict__", {}).get("fitrig_source")
    return source if isinstance(source, BatchesByStep) else None
