"""Timing the reads of a tf.data iterator inside a fused loop.

The graph reads the next batch while it trains on this one, and must go on doing so. So reads and
steps note their times apart, and the host works out which part of a read was waited for.
"""

from __future__ import annotations

import time
import weakref
from typing import Any, Callable

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops

from ..backends import device
from ..compat.fit_loop import STEP_WRAPPER
from ..compat.patches import Patches
from .input_wait import InputTimer, WaitSampler
from .rings import Ring


class DatasetTimer(InputTimer):
    def __init__(self, steps_per_execution: int) -> None:
        self._reads = Ring(steps_per_execution)
        self._step_ends = Ring(steps_per_execution)
        self._eager_seconds: float | None = None
        # Work on a GPU ends later than the host's clock says.
        self._times_graphs = not device.accelerators()
        self._timed_type = _timed_iterator_type(self._read)
        self._twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._timing = False
        self._is_new_iterator = False
        self._started = 0.0
        self._sampler = WaitSampler()
        self._resting = False
        self._has_rested = False

    def prepare(self, model: Any, patches: Patches) -> None:
        wrapper = getattr(model, STEP_WRAPPER, None)
        self._times_graphs &= wrapper is not None
        if wrapper is not None and self._times_graphs:
            patches.set(model, STEP_WRAPPER, lambda step: self._noting_its_end(wrapper(step)))

    def watch(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        iterator, self._started = arguments[0], time.perf_counter()
        self._timing = self._resting = self.switches_graph = False
        if type(iterator) is not iterator_ops.OwnedIterator:
            return arguments
        self._is_new_iterator = iterator not in self._twins
        if self._is_new_iterator:
            self._twins[iterator] = self._timed_type(
                components=(iterator._iterator_resource,), element_spec=iterator.element_spec
            )
        elif not self._sampler.wants_timing:
            self._resting = True
            self.switches_graph, self._has_rested = not self._has_rested, True
            return arguments
        self._timing = True
        return (self._twins[iterator], *arguments[1:])

    def take(self) -> float | None:
        elapsed = time.perf_counter() - self._started
        if not self._timing:
            counts = self._resting and not self.switches_graph
            return self._sampler.add_untimed(elapsed) if counts else None
        seconds, self._eager_seconds = self._eager_seconds, None
        reads, ends = self._reads.drain(), self._step_ends.drain()
        if not reads or not ends or reads[0].dropped or not len(ends[0].leaves[0]):
            return seconds
        ended = ends[0].leaves[0]
        asked, ready = reads[0].leaves[0][: len(ended)].T
        idle_since = np.maximum(asked, np.concatenate([asked[:1], ended[:-1]]))
        seconds = float(np.maximum(ready - idle_since, 0).sum())
        if not self._is_new_iterator:  # Any pipeline is slow to start.
            self._sampler.add_timed(elapsed, len(ended), seconds)
        return seconds

    def _read(self, read: Callable[[], Any]) -> Any:
        if tf.executing_eagerly():
            started = time.perf_counter()
            batch = read()
            self._eager_seconds = (self._eager_seconds or 0.0) + time.perf_counter() - started
            return batch
        if not self._times_graphs:
            return read()
        asked = tf.timestamp()
        with tf.control_dependencies([asked]):
            batch = read()
        self._reads.push([tf.stack([asked, _time_after(batch)])])
        return batch

    def _noting_its_end(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def noted_step(batch: Any) -> Any:
            logs = step(batch)
            if self._timing and not tf.executing_eagerly():
                self._step_ends.push([_time_after(logs)])
            return logs

        return device.plain_python(noted_step)


def _time_after(values: Any) -> Any:
    """Return the time at which the operation that gives these values has ended."""
    tensors = [each for each in tf.nest.flatten(values, expand_composites=True) if each is not None]
    with tf.control_dependencies(tensors[:1]):
        return tf.timestamp()


def _timed_iterator_type(timed: Callable[[Callable[[], Any]], Any]) -> Any:
    """Return an iterator class whose reads pass through `timed`, also inside a `tf.function`."""

    class Spec(iterator_ops.IteratorSpec):  # type: ignore[misc]
        @property
        def value_type(self) -> type:
            return TimedIterator

        def _from_components(self, components: Any) -> Any:
            return TimedIterator(components=components, element_spec=self._element_spec)

    class TimedIterator(iterator_ops.OwnedIterator):  # type: ignore[misc]
        @property
        def _type_spec(self) -> Any:
            return Spec(self.element_spec)

        def get_next(self) -> Any:
            return timed(super().get_next)

        def get_next_as_optional(self) -> Any:
            return timed(super().get_next_as_optional)

    return TimedIterator
