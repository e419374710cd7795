"""TensorFlow: tf.data keeps the batches, and one graph runs many of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ....callbacks.harness_api import Patches, device
from ...data.batches import untuned
from ...loop.losses import rows_in, weight_by_samples
from ...loop.step_functions import on_one_device

# A step so short keeps a CPU's cores busier if a few run side by side.
_SHORT_STEP_SECONDS = 0.002
_SIDE_BY_SIDE = 4


def kept(batch: Any) -> Any:
    return batch


def endless(batches: list[Any]) -> Any:
    return iter(untuned(tf.data.experimental.from_list(batches).repeat()))


def arrays_of(batch: Any) -> Iterator[list[Any]]:
    leaves = tf.nest.flatten(batch)
    for part in zip(*(device.on_each_replica(leaf) or [leaf] for leaf in leaves), strict=False):
        yield [array for array in map(_as_array, part) if array is not None]


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, tf.SparseTensor):
        leaf = tf.sparse.to_dense(tf.sparse.reorder(leaf))
    if isinstance(leaf, tf.RaggedTensor):
        return np.fromiter(leaf.to_list(), object)
    return np.asarray(leaf) if isinstance(leaf, tf.Tensor) else None


class TestFunction:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._is_short = False
        self._run = self._on_replicas() if device.replicas(model) > 1 else None
        self._may_overlap = not (
            self._run or model.run_eagerly or model.jit_compile or device.accelerators()
        )
        self._run = self._run or on_one_device(model, self._test_step)
        self._overlapped = tf.function(self._rounds, autograph=False)

    def __call__(self, execution: tuple[Any, int]) -> Any:
        batches, steps = execution
        assert self._run is not None
        rounds, started = (steps - 1) // _SIDE_BY_SIDE if self._is_short else 0, time.perf_counter()
        try:
            if rounds:
                self._overlapped(batches, tf.constant(rounds))
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        logs = self._run(batches, steps - rounds * _SIDE_BY_SIDE)
        if self._may_overlap and steps > 4 * _SIDE_BY_SIDE:
            self._is_short |= time.perf_counter() - started < steps * _SHORT_STEP_SECONDS
        return logs

    def _rounds(self, batches: Any, rounds: tf.Tensor) -> None:
        """Run a few steps a round. They wait for one another only to update the metrics."""
        step = tf.function(self._test_step, autograph=False)

        def one_round(done: tf.Tensor) -> list[tf.Tensor]:
            for batch in [next(batches) for _ in range(_SIDE_BY_SIDE)]:
                step(batch)
            return [done + 1]

        tf.while_loop(lambda done: done < rounds, one_round, [0], parallel_iterations=1)

    def _test_step(self, batch: Any) -> Any:
        def without_optionals(part: Any) -> Any:  # How Keras carries an input that is None.
            return None if isinstance(part, tf.experimental.Optional) else part

        batch = keras.tree.map_structure(without_optionals, batch)
        with Patches() as patches:
            weight_by_samples(self._model, patches, lambda: rows_in(batch))
            return self._model.test_step(batch)

    def _on_replicas(self) -> Callable[[Any, int], Any]:
        """Return a function that runs the strategy's own steps, one at a time."""
        model = self._model
        with Patches() as patches:
            patches.set(model, "test_function", None)
            model.make_test_function()
            step, model.test_function = model.test_function, None
        return lambda batches, steps: [step(batches) for _ in range(steps)][-1]


def forward(model: keras.Model, then: Callable[[], Any]) -> Callable[[Any], Any]:
    def call(x: Any) -> Any:
        model(x, training=False)
        return then()

    return call if model.run_eagerly else tf.function(call, reduce_retracing=True)
