"""Keeps the batch of TensorFlow's latest step, which only the graph gets to see."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from ..backends import device
from ..compat.fit_loop import STEP_WRAPPER
from ..compat.inputs.tf_data import tensors_in
from ..compat.patches import Patches


class LastBatch:
    """Holds the latest batch.

    Each step assigns its batch to variables. That shares the memory, and copies nothing.
    """

    def __init__(self) -> None:
        self._variables: dict[tuple[Any, ...], list[Any]] = {}
        self._latest: list[Any] | None = None

    def prepare(self, model: Any, patches: Patches) -> None:
        """Patch the model while its train function is being made."""
        wrapper = getattr(model, STEP_WRAPPER, None)
        if wrapper is not None:
            patches.set(model, STEP_WRAPPER, lambda step: self._keeping(wrapper(step)))

    def get(self) -> list[Any] | None:
        """Return the batch's tensors, or None if they are not known."""
        if self._latest is not None or len(self._variables) != 1:
            return self._latest
        (variables,) = self._variables.values()
        return [variable.value() for variable in variables]

    def _keeping(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def keep_and_step(batch: Any) -> Any:
            tensors = tensors_in(batch)
            self._latest = tensors if tf.executing_eagerly() else None
            if self._latest is None:
                with tf.device("CPU"):
                    for variable, tensor in zip(self._variables_for(tensors), tensors):
                        variable.assign(tensor, read_value=False)
            return step(batch)

        return device.plain_python(keep_and_step)

    def _variables_for(self, tensors: list[Any]) -> list[Any]:
        types = tuple(tensor.dtype for tensor in tensors)
        if types not in self._variables:
            with tf.init_scope(), tf.device("CPU"):
                self._variables[types] = [
                    ResourceVariable(
                        tf.zeros(0, dtype), trainable=False, shape=tf.TensorShape(None)
                    )
                    for dtype in types
                ]
        return self._variables[types]
