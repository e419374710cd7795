"""`keras.utils.PyDataset`. A resume repeats its epoch hooks, and then asks for a batch by index."""

from __future__ import annotations

import array
import collections
import copy
import itertools
import threading
from multiprocessing.pool import ThreadPool
from typing import Any, Iterator

import numpy as np

from ..fit_loop import after
from ..patches import Patches
from ..random_state import Generators, States, generators_in, host_generators, restore
from .passes import DrawWatch
from .source import LazyOrder, Opened, OpenPass, Source, fingerprint
from .worker_pools import WatchedPool

_COMPARED_SAMPLES = 64
_SECONDS_FOR_THE_ORDER = 60.0
_SECONDS_BETWEEN_LOOKS = 0.002
# Keras's trial read, which builds the model, leaves batches in the queue before `fit` begins.
_LEFT_BY_KERAS = -1


class PyDatasetSource(Source):
    state_key = "PyDatasetSource"
    needs: tuple[str, ...] = ("py_dataset", "_get_iterator", "_standardize_batch")
    has_hooks = True
    always_seeks = True

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator)
        self._dataset = self.adapter.py_dataset
        self._first_orders = _orders_in(self._dataset)

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        patches.set(self.adapter, "_get_iterator", open_pass)
        self._rebuild_for_tensorflow(patches)

    def open(self, opening: Any = None) -> Any:
        if self.notes_places and not getattr(self.adapter, "enqueuer", None):
            return self.open_at(0, None, opening).batches
        return type(self.adapter)._get_iterator(self.adapter)

    def open_at(self, index: int, state: Any, opening: Any) -> Opened:
        def indices() -> Iterator[Any]:
            twin = copy.copy(self.adapter)
            twin.py_dataset = _Indices(self._dataset.num_batches)
            twin._standardize_batch = lambda chosen: chosen
            return self.noting(after(index, type(twin)._get_iterator(twin)), index)

        order = LazyOrder(indices)
        return Opened(
            (self.adapter._standardize_batch(self._dataset[i]) for i in order), order.draw
        )

    def place_of(self, index: int) -> dict[str, Any]:
        """Return the `batch_index` for which the data set was asked. It alone knows the samples."""
        place = super().place_of(index)
        return place and {"batch_index": place["indices"]}

    def generators(self) -> Generators:
        return generators_in({"dataset": self._dataset})

    def get_state(self, trained: int) -> Any:
        return {"orders": self._first_orders}

    def set_state(self, state: Any) -> None:
        # In a script with no seed, the data set has shuffled itself anew before `fit` began.
        for name, (order, beside) in state["orders"].items() if state else ():
            present, beside_now = self._first_orders.get(name, ((), None))
            if len(present) == len(order) and beside_now == beside:
                held = getattr(self._dataset, name)
                held[:] = order.tolist() if isinstance(held, list) else order
                self._first_orders[name] = order, beside


class PyDatasetWithWorkers(PyDatasetSource):
    """A `PyDataset` that is read by worker threads or processes.

    Keras's workers fill a queue, and what is left in it is trained first in the next epoch.

    So the batches that wait there are kept, by their indices, and a resume fetches them again.
    """

    state_key = "PyDatasetWithWorkers"
    needs = (*PyDatasetSource.needs, "enqueuer")
    draws_at_each_read = False

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator)
        self._enqueuer = self.adapter.enqueuer
        self._start_workers, self._make_pool = self._enqueuer.start, self._enqueuer.executor_fn
        self._left_by_keras = list(self._enqueuer.ready_queue.queue)
        # The indices given to the workers since each of their starts, less those long trained.
        self._starts = [_Start(_LEFT_BY_KERAS, range(len(self._left_by_keras)))]
        self._forgotten = 0
        self._start_arguments: tuple[Any, ...] | None = None
        self._order_draws: States = {}
        self._order_is_drawn = threading.Event()
        self._fetched: collections.deque[Any] = collections.deque()
        self._is_replaying = self._is_at_full_queue = False
        self._endless = self._enqueuer.indices if self._dataset.num_batches is None else None
        self._last_index: int | None = None
        self._pool: WatchedPool | None = None

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        super().tap(patches, open_pass)
        patches.set(self._enqueuer, "start", self._start_after_hook)
        patches.set(self._enqueuer, "stop", self._stop_once_full)
        patches.set(self._enqueuer, "executor_fn", self._noting_indices)

    def open(self, opening: Any = None) -> Any:
        return self._batches_from(0)

    def open_at(self, index: int, state: Any, opening: Any) -> Opened:
        if self._is_replaying:
            return Opened(self._batches_from(index))
        # The checkpoint does not say what was in the queue.
        batches, self._forgotten = self._batches_from(0), -index - 1
        return Opened(batches, lambda: after(index, batches))

    def after_hook(self, hooks_run: int) -> None:
        if self._is_replaying:
            for start in self._starts:
                if start.at == hooks_run:
                    self._fetched.extend(self._dataset[index] for index in start.indices)
        elif self._start_arguments is not None and self.adapter._within_epoch:
            self._starts.append(_Start(hooks_run, ()))
            self._begin_work()

    def get_state(self, trained: int) -> Any:
        # The last trained batch stays, for a resume to check.
        for start in self._starts:
            self._forgotten += start.forget(trained - 1 - self._forgotten)
        self._starts[:-1] = [start for start in self._starts[:-1] if start.indices]
        starts: list[Any] = [[s.at, s.indices.tolist(), s.forgotten] for s in self._starts]
        return {
            **super().get_state(trained),
            "starts": starts,
            "order_draws": self._order_draws,
            "last_index": starts[-1][1][-1] if starts[-1][1] else self._last_index,
        }

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if state is None:
            return
        self._is_replaying, self._order_draws = True, state["order_draws"]
        self._starts, self._forgotten = [_Start(*start) for start in state["starts"]], -1
        self._enqueuer.ready_queue.queue.clear()
        if self._starts[0].at == _LEFT_BY_KERAS:
            # How far Keras's thread got with its trial read is a matter of timing.
            left, unread = self._left_by_keras, getattr(self._enqueuer, "indices", ())
            missing = max(self._starts[0].indices, default=-1) + 1 - len(left)
            left += [self._dataset[index] for index in itertools.islice(unread, max(missing, 0))]
            self._fetched.extend(left[i] for i in self._starts[0].indices if i < len(left))
        self._last_index = state["last_index"]
        if self._endless is not None and self._last_index is not None:
            stride = getattr(self._enqueuer, "_num_data_shards", 1)
            self._endless = itertools.count(self._last_index + stride, stride)

    def after_replay(self) -> None:
        was_replaying, self._is_replaying = self._is_replaying, False
        if was_replaying and self.adapter._within_epoch:
            restore(host_generators(), self._order_draws)
            self._begin_work()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.end()

    def _batches_from(self, index: int) -> Iterator[Any]:
        length, queued = self.adapter.num_batches, super().open()
        numbers = itertools.count() if length is None else range(index, length)
        standardize, fetched = self.adapter._standardize_batch, self._fetched
        return (standardize(fetched.popleft()) if fetched else next(queued) for _ in numbers)

    def _start_after_hook(self, *arguments: Any) -> None:
        """Start the workers only once the data set's epoch hook has run.

        The workers' thread shuffles, which must not mix with what the data set's hook draws.
        """
        self._start_arguments = arguments

    def _stop_once_full(self, **arguments: Any) -> None:
        """Stop the workers only once they have filled their queue.

        Otherwise, how many batches are left for the next epoch would be a matter of timing.
        """
        enqueuer, thread = self._enqueuer, self._enqueuer.run_thread
        while not arguments and thread is not None and thread.is_alive():
            if self._is_at_full_queue and enqueuer.future_queue.full():
                break
            thread.join(_SECONDS_BETWEEN_LOOKS)
        type(enqueuer).stop(enqueuer, **arguments)

    def _begin_work(self) -> None:
        watch = DrawWatch(host_generators())
        watch.before_call()
        self._order_is_drawn.clear()
        self._start_workers(*(self._start_arguments or ()))
        self._order_is_drawn.wait(_SECONDS_FOR_THE_ORDER)
        self._order_draws, _ = watch.after_call()

    def _noting_indices(self, datasets: Any) -> Any:
        """Note the order of the batches. The workers' thread calls this once it has shuffled."""
        start = self._starts[-1]
        given = start.forgotten + len(start.indices)
        order = after(given, self._enqueuer.indices) if self._endless is None else self._endless

        def noted() -> Iterator[int]:
            for index in order:
                start.indices.append(index)
                self._is_at_full_queue = self._enqueuer.future_queue.full()
                yield index

        self._enqueuer.indices, self._is_at_full_queue = noted(), False
        self._order_is_drawn.set()
        pool = self._make_pool(datasets)
        self._pool = None if isinstance(pool, ThreadPool) else WatchedPool(pool)
        return self._pool or pool


class _Start:
    """The indices that the workers were given after the event at which they were started."""

    def __init__(self, at: int, indices: Any, forgotten: int = 0) -> None:
        self.at, self.indices, self.forgotten = at, array.array("q", indices), forgotten

    def forget(self, most: int) -> int:
        count = max(min(most, len(self.indices)), 0)
        del self.indices[:count]
        self.forgotten += count
        return count


class _Indices:
    """A data set whose batches are their own indices."""

    def __init__(self, num_batches: int | None) -> None:
        self.num_batches = num_batches

    def __getitem__(self, index: int) -> int:
        return index


def _orders_in(dataset: Any) -> dict[str, tuple[Any, str]]:
    """Return a copy of each attribute that is a permutation of 0, 1, 2 and so on.

    Beside each is a fingerprint of the other attributes of its length. If those differ in another
    process, they are shuffled along with it, and putting it back alone would mix the samples up.
    """
    attributes = vars(dataset)
    orders = {name: np.array(value) for name, value in attributes.items() if _is_permutation(value)}

    def beside(order: Any) -> str:
        others = (attributes[name] for name in sorted(attributes.keys() - orders.keys()))
        heads = (each[:_COMPARED_SAMPLES] for each in others if _has_length(each, len(order)))
        return fingerprint([repr(head) if isinstance(head, list) else head for head in heads])

    return {name: (order, beside(order)) for name, order in orders.items()}


def _has_length(value: Any, length: int) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) == length
    is_array = hasattr(type(value), "__array__")
    return is_array and tuple(getattr(value, "shape", ()))[:1] == (length,)


def _is_permutation(value: Any) -> bool:
    if type(value) is np.ndarray:
        holds_indices = value.ndim == 1 and value.dtype.kind in "iu" and value.flags.writeable
    else:
        holds_indices = type(value) is list and all(type(item) is int for item in value)
    if not holds_indices or len(value) < 2 or np.min(value) or np.max(value) != len(value) - 1:
        return False
    return bool(np.bincount(np.asarray(value, np.int64)).all())
