"""Arrays on JAX and PyTorch. A resume asks Keras for the pass's order, and goes on within it."""

from __future__ import annotations

import copy
import functools
from typing import Any, Iterator

from ..fit_loop import after
from ..patches import Patches
from ..version import keras
from .source import LazyOrder, Opened, OpenPass, Source, Tap

ARRAY_ATTRIBUTES = ("_inputs", "_num_samples", "_batch_size", "_size", "_shuffle")


def identity_of_arrays(adapter: Any) -> dict[str, Any]:
    return {
        "the number of samples": adapter._num_samples,
        "batch_size": int(adapter._batch_size),
        "shuffle": adapter._shuffle
        if isinstance(adapter._shuffle, str)
        else bool(adapter._shuffle),
    }


def is_read_in_one_order(adapter: Any) -> bool:
    """Return whether a pass's batches are consecutive pieces of one list of indices."""
    return adapter._shuffle != "batch" and getattr(adapter, "_num_data_shards", 1) == 1


class _Arrays(Source):
    always_seeks = True

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator)
        self.draws_at_each_read = self.adapter._shuffle == "batch"

    def identity(self) -> dict[str, Any]:
        return identity_of_arrays(self.adapter)

    def _lazy_order(self, index: int) -> LazyOrder:
        return LazyOrder(lambda: self.noting(self._order_from(index), index))

    def _order_from(self, index: int) -> Iterator[Any]:
        """Return the sample indices of each batch, beginning at the given batch."""
        twin = copy.copy(self.adapter)
        if not is_read_in_one_order(twin):
            return after(index, self._batches_of(twin))
        count, size = twin._num_samples, twin._batch_size
        twin._batch_size, twin._size = count, 1  # Its only batch is then the whole order.
        order = next(self._batches_of(twin))
        starts = range(index * size, count, size)
        if isinstance(order, slice):
            return (slice(start, min(start + size, count)) for start in starts)
        return (order[start : start + size] for start in starts)

    def _batches_of(self, adapter: Any) -> Any:
        """Return the samples of each of an adapter's batches, as it would choose them."""
        raise NotImplementedError


class JaxArrays(_Arrays):
    state_key = "JaxArrays"
    needs = (*ARRAY_ATTRIBUTES, "_get_iterator")

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator)
        self._slicing: tuple[Any, Any] | None = None

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        def get_iterator(take: Any, arrays: Any) -> Iterator[Any]:
            self._slicing = take, arrays
            return open_pass()

        patches.set(self.adapter, "_get_iterator", get_iterator)

    def open(self, opening: Any = None) -> Any:
        if self.notes_places:
            return self.open_at(0, None, opening).batches
        return type(self.adapter)._get_iterator(self.adapter, *self._how_to_slice)

    def open_at(self, index: int, state: Any, opening: Any) -> Opened:
        (take, arrays), order = self._how_to_slice, self._lazy_order(index)
        takes = (functools.partial(take, indices=indices) for indices in order)
        batches = (keras.tree.map_structure(each, arrays, none_is_leaf=False) for each in takes)
        return Opened(batches, order.draw)

    @property
    def _how_to_slice(self) -> tuple[Any, Any]:
        """Keras's function that takes samples from an array, and the arrays as it wants them."""
        if self._slicing is None:
            with Patches() as patches:
                patches.set(self.adapter, "_get_iterator", lambda *arguments: arguments)
                self._slicing = self.adapter.get_jax_iterator()
        return self._slicing

    def _batches_of(self, adapter: Any) -> Any:
        return type(adapter)._get_iterator(adapter, lambda _, indices: indices, 0)


class TorchArrays(_Arrays):
    state_key = "TorchArrays"
    needs = ARRAY_ATTRIBUTES

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        patches.set(self.adapter, "get_torch_dataloader", lambda: Tap(None, open_pass))

    def open(self, opening: Any = None) -> Any:
        if self.notes_places:
            return self.open_at(0, None, opening).batches
        return iter(_loader_of(self.adapter))

    def open_at(self, index: int, state: Any, opening: Any) -> Opened:
        loader, order = _loader_of(self.adapter), self._lazy_order(index)
        vars(loader)["batch_sampler"] = order  # Its `__setattr__` refuses that.
        return Opened(iter(loader), order.draw)

    def _batches_of(self, adapter: Any) -> Any:
        return iter(_loader_of(adapter).batch_sampler)


def _loader_of(adapter: Any) -> Any:
    return type(adapter).get_torch_dataloader(adapter)
