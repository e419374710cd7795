"""Generators, which can only be read from their start, and grain, whose iterators save theirs."""

from __future__ import annotations

from typing import Any

from ..patches import Patches
from .source import Memory, Opened, OpenPass, Source


class GeneratorSource(Source):
    state_key = "GeneratorSource"
    needs = ("generator",)
    passes_kept = 8  # As validation data it has a pass an epoch, and may shuffle in any of them.

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator)
        self._generator = self.adapter.generator

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        patches.set(self.adapter, "generator", open_pass)

    def open(self, opening: Any = None) -> Any:
        return iter(self._generator())

    def memory(self) -> Memory:
        return Memory.POSITION


class GrainSource(Source):
    """A `MapDataset`, an `IterDataset` or a `DataLoader`."""

    state_key = "GrainSource"
    needs = ("_dataset",)
    draws_at_each_read = False  # grain gives each element a generator of its own.

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator)
        self._dataset = self.adapter._dataset

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        patches.set(self.adapter, "_dataset", _as_grain_dataset(open_pass))
        self._rebuild_for_tensorflow(patches)

    def open(self, opening: Any = None) -> Any:
        return iter(self._dataset)

    def open_at(self, index: int, state: Any, opening: Any) -> Opened | None:
        if state is None:
            return None
        batches: Any = self.open()
        try:
            batches.set_state(state)
        except (KeyError, TypeError, ValueError):
            # The pipeline has changed, or a DataLoader's source has an address in its `repr`.
            return None
        return Opened(batches)

    def state_of(self, batches: Any) -> Any:
        return batches.get_state()


def _as_grain_dataset(open_pass: OpenPass) -> Any:
    """Return a grain data set whose iterators come from a function.

    Keras adds its conversions with `map`, and so needs one of grain's own types.
    """
    import grain

    class Batches(grain.DatasetIterator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self._batches = open_pass()

        def __next__(self) -> Any:
            return next(self._batches)

        def get_state(self) -> Any:
            raise NotImplementedError("The iterator beneath this one has the state.")

        def set_state(self, state: Any) -> None:
            raise NotImplementedError("The iterator beneath this one has the state.")

    class Dataset(grain.IterDataset):  # type: ignore[misc]
        def __iter__(self) -> Batches:
            return Batches()

    return Dataset()
