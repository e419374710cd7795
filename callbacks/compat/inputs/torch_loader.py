"""PyTorch's `DataLoader`, and torchdata's, which saves its own state."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
import sys
from typing import Any, Callable, Iterator

from ..fit_loop import after
from ..patches import Patches
from ..random_state import Generators, generators_in, host_generators
from .source import LazyOrder, Memory, Opened, OpenPass, Source, Tap, fingerprint


class DataLoaderSource(Source):
    """PyTorch's `DataLoader`.

    A resume skips indices in the sampler, unless the workers draw random numbers.

    Their generators are out of reach, and come to the same state only by loading the same samples.
    """

    state_key = "DataLoaderSource"
    needs = ("_dataloader",)

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator)
        loader = self._loader = self.adapter._dataloader
        self._is_indexed = not isinstance(
            loader.dataset, sys.modules["torch"].utils.data.IterableDataset
        )
        self._sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._persists = bool(loader.num_workers and loader.persistent_workers)
        self._workers_draw: bool | None = None
        self.always_seeks = self._is_indexed and not loader.num_workers
        self._shows_indices = self._is_indexed

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        patches.set(self.adapter, "_dataloader", Tap(self._loader, open_pass))

    def open(self, opening: Any = None) -> Any:
        loader, name = self._loader, self._sampler_name
        with Patches() as patches:
            if self.notes_places and self._shows_indices:
                patches.set(loader, name, _Noting(self, getattr(loader, name), 0))
            return _apart_from_signals(iter(loader))

    def prepare_to_seek(self) -> None:
        if self._workers_draw is None:
            can_try = self._is_indexed and self._loader.num_workers
            self._workers_draw = bool(can_try and _draws_in_workers(self._loader))

    def open_at(self, index: int, state: Any, opening: Any) -> Opened | None:
        if not self._is_indexed or self._workers_draw:
            return None
        loader = self._loader
        skipping = _SkippingOnce(getattr(loader, self._sampler_name), index)
        sampler = _Noting(self, skipping, index)
        if self._persists and loader._iterator is not None:
            loader._iterator._index_sampler = sampler
        with Patches() as patches:
            patches.set(loader, self._sampler_name, sampler)
            return Opened(_apart_from_signals(iter(loader)), skipping.first.draw)

    def memory(self) -> Memory:
        self.prepare_to_seek()
        if self._persists:
            return Memory.BATCHES if self._workers_draw or not self._is_indexed else Memory.PASSES
        # Workers read copies of the data set. Without them, it may count its own iterations.
        return Memory.NOTHING if self._is_indexed or self._loader.num_workers else Memory.PASSES

    def skip_pass(self, reads: int) -> None:
        """A sampler of the user's may count its iterations, to shuffle each one differently."""
        loader = self._loader
        if all(type(each).__module__.startswith("torch") for each in self._samplers.values()):
            return
        sampler = getattr(loader, self._sampler_name)
        if loader.num_workers:
            iter(sampler)  # PyTorch asks twice, and reads ahead.
            reads += loader.num_workers * loader.prefetch_factor
        after(reads, sampler)

    def generators(self) -> Generators:
        holders = {"loader": self._loader, **self._samplers}
        return generators_in({**holders, **_datasets_in(self._loader)})

    @property
    def _samplers(self) -> dict[str, Any]:
        loader = self._loader
        found = {
            "sampler": loader.sampler,
            "batch_sampler": loader.batch_sampler,
            "inner_sampler": getattr(loader.batch_sampler, "sampler", None),
        }
        return {name: sampler for name, sampler in found.items() if sampler is not None}


class StatefulLoaderSource(DataLoaderSource):
    state_key = "StatefulLoaderSource"

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator)
        self.always_seeks = self._shows_indices = False  # It saves the state of its sampler.
        datasets = _datasets_in(self._loader).values()
        self._streams = [each for each in datasets if hasattr(each, "_starting_state_dict")]
        # The state of a Hugging Face stream leaves out its shuffle buffer. And the stream begins
        # each later pass at a state that it was given, which a worker that persists would keep.
        is_lossy = self._persists or any(map(_has_shuffle_buffer, self._streams))
        self._can_seek, self._has_sought = not (self._streams and is_lossy), False

    def open(self, opening: Any = None) -> Any:
        self._forget_loaded_states()
        return super().open(opening)

    def close(self) -> None:
        self._forget_loaded_states()

    def _forget_loaded_states(self) -> None:
        for stream in self._streams if self._has_sought else ():
            stream._starting_state_dict = None
        self._has_sought = False

    def open_at(self, index: int, state: Any, opening: Any) -> Opened | None:
        if state is None or self._workers_draw or not self._can_seek:
            return None
        self._has_sought = True
        self._loader.load_state_dict(state)
        try:
            return Opened(_apart_from_signals(iter(self._loader)))
        except AssertionError:  # It is the state of another number of workers.
            self._loader.load_state_dict({})
            self._loader.next_iter_state = None
            return None

    def state_of(self, batches: Iterator[Any]) -> Any:
        # A data set may hand out its own dict.
        return copy.deepcopy(self._loader.state_dict()) if self._can_seek else None


class _SkippingOnce:
    """A sampler whose first pass leaves out some batches. Workers that persist keep it."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler = sampler
        self.first = LazyOrder(lambda: after(count, sampler))
        self._passes = itertools.chain([self.first], itertools.repeat(sampler))

    def __iter__(self) -> Iterator[Any]:
        yield from next(self._passes)

    def __len__(self) -> int:
        return len(self._sampler)


class _Noting:
    """A sampler that reports its indices to the source. Its first pass may begin part way."""

    def __init__(self, source: Source, sampler: Any, first: int) -> None:
        self._source, self._sampler, self._first = source, sampler, first

    def __iter__(self) -> Iterator[Any]:
        return self._noted(iter(self._sampler))

    def __len__(self) -> int:
        return len(self._sampler)

    def _noted(self, order: Iterator[Any]) -> Iterator[Any]:
        first, self._first = self._first, 0  # PyTorch drops some passes unread.
        yield from self._source.noting(order, first)


def _has_shuffle_buffer(stream: Any) -> bool:
    """Return whether any stage of a Hugging Face `IterableDataset` holds samples back."""
    stages = [stream._ex_iterable]
    for stage in stages:  # It grows.
        inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
        stages += [each for each in inner if each is not None]
    return any(hasattr(stage, "buffer_size") for stage in stages)


def _datasets_in(loader: Any) -> dict[str, Any]:
    """Return the data set, those that it wraps as `Subset` does, and their transforms."""
    found: dict[str, Any] = {}
    name, dataset = "dataset", loader.dataset
    while dataset is not None and len(found) < 16:
        found.update({name: dataset, f"{name}.transform": getattr(dataset, "transform", None)})
        name, dataset = f"{name}.dataset", getattr(dataset, "__dict__", {}).get("dataset")
    return found


def _draws_in_workers(loader: Any) -> bool:
    """Have one worker load the same batch twice, and see whether anything has changed."""
    is_batched = loader.batch_sampler is not None
    key = list(range(min(loader.batch_size or 1, len(loader.dataset)))) if is_batched else 0
    trial = sys.modules["torch"].utils.data.DataLoader(
        loader.dataset,
        num_workers=1,
        collate_fn=functools.partial(_outcome, loader.collate_fn),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        **{"batch_sampler": [key] * 2}
        if is_batched
        else {"sampler": [key] * 2, "batch_size": None},
    )
    try:
        first, second = trial
    except Exception:  # Its sampler's keys need not be numbers. Reading up to the batch is safe.
        return True
    return bool(first != second)


def _outcome(collate: Callable[[Any], Any], samples: Any) -> str:
    batch, worker = collate(samples), sys.modules["torch"].utils.data.get_worker_info()
    generators = {**host_generators(), **generators_in(_datasets_in(worker))}
    return fingerprint([batch, [repr(each.peek()) for each in generators.values()]])


def _apart_from_signals(batches: Any) -> Any:
    """Take the workers out of this process's group, to which torchrun and Ctrl-C send signals.

    They would die of one, and PyTorch then raises before the run is saved. They still end when this
    process does.
    """
    for worker in getattr(batches, "_workers", ()):
        with contextlib.suppress(AttributeError, OSError):  # Only a forked child can be moved.
            os.setpgid(worker.pid, worker.pid)
    return batches
