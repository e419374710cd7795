"""The `LayerRecorder` of TensorFlow. Variables tell the graph which steps are due."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import control_flow_util_v2

from ..backends import device
from ..backends.base import Buffer, Tensor
from ..backends.tensorflow import is_compiling_with_xla
from ..compat.patches import Patches
from .layer_norms import LayerRecorder, Squares, ordered, size_of, squares_of
from .updates import Update, Weights

_MOST_ALWAYS_READ = 2**15


class TensorFlowLayerRecorder(LayerRecorder):
    """Each step looks up its flag, and writes its row. Idle steps share one last flag and row."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._idle = capacity
        self._flags = device.buffer([capacity + 1], "float32")
        self._place = device.buffer((), "int64")
        self._tables: dict[tuple[int, ...], tuple[list[Any], Buffer]] = {}
        self.on_update = self._on_update

    def wrap(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def counted_step(data: Any) -> Any:
            logs = step(data)
            if device.replica() == 0:
                self._place.set(tf.minimum(self._place.get() + 1, self._idle))
            return logs

        return device.plain_python(counted_step)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if not self.due:
            return function(*arguments)
        self._flags.set(np.isin(np.arange(self._idle + 1), self.due).astype("float32"))
        self._place.set(0)
        try:
            result = function(*arguments)
        finally:
            self._flags.set(tf.zeros(self._idle + 1))
        for variables, table in self._tables.values():
            rows = table.to_host()
            self._measured += [Squares(at, variables, rows[at].copy) for at in self.due]
            table.set(np.zeros_like(rows))
        return result

    def _on_update(self, update: Update) -> Callable[[Weights], None] | None:
        if device.replica() != 0:  # All replicas have the same gradients and weights by now.
            return None
        place, size = self._place.get(), size_of(update.variables)
        is_due = tf.gather(self._flags.get(), place) > 0
        key = tuple(map(id, update.variables))
        if key not in self._tables:
            table = device.buffer([self._idle + 1, size], "float32")
            self._tables[key] = ordered(update.variables), table
        before = [_kept(each, is_due) for each in update.weights()]

        def measure(weights: Weights) -> Tensor:
            old = list(map(_in_shape, before, update.variables))
            return squares_of(update, old, [tf.convert_to_tensor(each) for each in weights()])

        def finish(weights: Weights) -> None:
            vector = _if(is_due, lambda: measure(weights), lambda: tf.zeros(size))
            self._tables[key][1].set_row(place, vector)

        return finish


def _kept(variable: Any, is_due: Tensor) -> Tensor:
    """Read a variable. TensorFlow then copies it for the update, so a large one only when due."""
    if is_compiling_with_xla() or variable.shape.num_elements() <= _MOST_ALWAYS_READ:
        return tf.convert_to_tensor(variable)
    return _if(is_due, lambda: tf.convert_to_tensor(variable), lambda: tf.zeros(0, variable.dtype))


def _in_shape(kept: Tensor, variable: Any) -> Tensor:
    return kept if kept.shape == variable.shape else tf.reshape(kept, variable.shape)


def _if(condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Return a branch that stays one operation. Else each step would visit all that it skips."""
    with Patches() as patches:
        patches.set(control_flow_util_v2, "_DISABLE_LOWER_USING_SWITCH_MERGE", True)
        return tf.cond(condition, then, otherwise)
