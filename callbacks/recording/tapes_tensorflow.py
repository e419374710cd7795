"""The tape of TensorFlow, where the graph of a fused execution reads the batches itself."""

from __future__ import annotations

import collections
import threading
import uuid
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf

from ..backends import device
from ..compat.fit_loop import STEP_WRAPPER
from ..compat.patches import Patches
from .tapes import Tape


class TensorFlowTape(Tape):
    """Each step leaves its batch in a staging area. That shares the memory, and copies nothing.

    Batches are trained on again from a data set of the same type. So the same graph runs, and
    rounds in the same way.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._strategy = model.distribute_strategy
        self._name = f"fitrig_{uuid.uuid4().hex}"
        self._layout: Any = None
        self._types: list[Any] = []
        self._element_spec: Any = None
        self._is_distributed = False
        self._feed: _Feed | None = None

    def prepare(self, model: Any, patches: Patches) -> None:
        wrapper = getattr(model, STEP_WRAPPER)
        patches.set(model, STEP_WRAPPER, lambda step: self._keeping(wrapper(step)))

    def recording(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        self._element_spec = arguments[0].element_spec
        self._is_distributed = isinstance(arguments[0], tf.distribute.DistributedIterator)
        return arguments

    def take(self, lengths: Sequence[int]) -> list[Sequence[Any]]:
        self._batches += [self._staged(tf.raw_ops.Unstage) for _ in range(self._count())]
        return super().take(lengths)

    def clear(self) -> Sequence[Any]:
        if count := self._count():
            self._batches.append(self._staged(tf.raw_ops.StagePeek, index=count - 1))
            self._call(tf.raw_ops.StageClear)
        return super().clear()

    def run(self, function: Callable[..., Any], batches: Sequence[Any]) -> Any:
        if self._feed is None or self._feed.element_spec != self._element_spec:
            strategy = self._strategy if self._is_distributed else None
            self._feed = _Feed(self._element_spec, strategy)
        parts = [part for batch in batches for part in self._of_each_replica(batch)]
        logs = function(self._feed.iterator_of(parts))
        self.clear()
        return logs

    def close(self) -> None:
        super().close()
        self._feed = None

    def on_host(self, batch: Any) -> list[Any]:
        return [tf.nest.map_structure(_as_array, part) for part in self._of_each_replica(batch)]

    def bytes_of(self, batch: Any) -> int:
        return sum(map(device.bytes_of, tf.nest.flatten(batch, expand_composites=True)))

    def _of_each_replica(self, batch: Any) -> Sequence[Any]:
        return self._strategy.experimental_local_results(batch) if self._is_distributed else [batch]

    def _keeping(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def keep_and_step(batch: Any) -> Any:
            if tf.executing_eagerly():
                self._batches.append(batch)
                return step(batch)
            tensors = [each for each in _leaves(batch) if each is not None]
            self._layout, self._types = batch, [tensor.dtype for tensor in tensors]
            with tf.device("CPU:0"):
                tf.raw_ops.Stage(values=tensors, shared_name=self._name)
            return step(batch)

        return device.plain_python(keep_and_step)

    def _count(self) -> int:
        return int(self._call(tf.raw_ops.StageSize)) if self._types else 0

    def _staged(self, operation: Callable[..., Any], **arguments: Any) -> Any:
        tensors: Iterator[Any] = iter(self._call(operation, **arguments))
        leaves = [None if each is None else next(tensors) for each in _leaves(self._layout)]
        return tf.nest.pack_sequence_as(self._layout, leaves, expand_composites=True)

    def _call(self, operation: Callable[..., Any], **arguments: Any) -> Any:
        with tf.device("CPU:0"):
            return operation(dtypes=self._types, shared_name=self._name, **arguments)


class _Feed:
    """Hands batches to a graph. A new data set or iterator costs as much as dozens of steps."""

    def __init__(self, element_spec: Any, strategy: Any) -> None:
        self.element_spec = element_spec
        waiting = self._waiting = _Waiting()

        def dataset(*_: Any) -> Any:
            spec = tf.nest.map_structure(_of_one_replica, element_spec)
            options = tf.data.Options()  # To read ahead would be to find the end, each time.
            options.experimental_optimization.inject_prefetch = False
            data = tf.data.Dataset.from_generator(waiting.drain, output_signature=spec)
            return data.with_options(options)

        self._data = strategy.distribute_datasets_from_function(dataset) if strategy else dataset()
        self._iterator: Any = None

    def iterator_of(self, parts: list[Any]) -> Any:
        """Return an iterator over just these batches. The last iterator is reused until it ends."""
        with self._waiting.lock:
            self._waiting.parts = collections.deque(parts)
            has_ended, self._waiting.has_ended = self._waiting.has_ended, False
        if has_ended:
            self._iterator = iter(self._data)
        return self._iterator


class _Waiting:
    """What a `_Feed` shares with tf.data's threads."""

    def __init__(self) -> None:
        self.parts: collections.deque[Any] = collections.deque()
        self.has_ended = True
        self.lock = threading.Lock()

    def drain(self) -> Iterator[Any]:
        while True:
            with self.lock:
                self.has_ended = not self.parts
                if self.has_ended:
                    return
                part = self.parts.popleft()
            yield part


def _leaves(batch: Any) -> list[Any]:
    return list(tf.nest.flatten(batch, expand_composites=True))


def _of_one_replica(spec: Any) -> Any:
    is_per_replica = issubclass(spec.value_type, tf.distribute.DistributedValues)
    return spec._value_specs[0] if is_per_replica else spec


def _as_array(part: Any) -> Any:
    if isinstance(part, tf.RaggedTensor):
        part = part.to_tensor()
    elif isinstance(part, tf.SparseTensor):
        part = tf.sparse.to_dense(part)
    return part.numpy() if isinstance(part, tf.Tensor) else None
