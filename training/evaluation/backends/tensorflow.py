"""TensorFlow: tf.data keeps the batches, and one graph runs many of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ....callbacks.backends import device
from ....callbacks.compat.patches import Patches
from ...data.batches import untuned
from ...loop.losses import rows_in, weight_by_samples
from ...loop.step_functions import on_one_device


def assign(variable: Any, array: Any) -> None:
    if device.on_each_replica(variable.value) or array.dtype != np.float32:
        variable.assign(array)
    else:  # Keras and `tf.Variable` take ten times as long, and copy the array.
        tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=array)


def kept(batch: Any) -> Any:
    def copy(leaf: Any) -> Any:  # A tensor may share the memory of the array that it came from.
        is_dense = isinstance(leaf, tf.Tensor) and leaf.dtype != tf.variant
        return tf.raw_ops.DeepCopy(x=leaf) if is_dense else leaf

    return tf.nest.map_structure(copy, batch)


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
        is_distributed = device.replicas(model) > 1
        self._run = self._on_replicas() if is_distributed else on_one_device(model, self._test_step)

    def __call__(self, execution: tuple[Any, int]) -> Any:
        return self._run(*execution)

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
