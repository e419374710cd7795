"""Keeps a step of TensorFlow's from beginning before its batch has come.

A graph runs each operation as soon as its own inputs are ready. While the batch is still awaited,
the optimizer's count and the layers' seeds would already advance, and no whole step could be saved.
"""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from ..backends import device
from ..compat.fit_loop import STEP_WRAPPER
from ..compat.inputs.tf_data import tensors_in
from ..compat.patches import Patches


class StepGate:
    """Makes the whole step depend on its batch.

    Attributes:
        is_used: Whether the train function has been made with it.
    """

    def __init__(self) -> None:
        self.is_used = False

    def prepare(self, model: Any, patches: Patches) -> None:
        """Patch the model while its train function is being made."""
        wrapper = getattr(model, STEP_WRAPPER, None)
        if wrapper is not None:
            patches.set(model, STEP_WRAPPER, lambda step: self._gated(wrapper(step)))

    def _gated(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def step_after_its_batch(batch: Any) -> Any:
            if tf.executing_eagerly():
                return step(batch)
            # Not the tensor itself: TensorFlow drops a dependency on one of the call's own inputs.
            with tf.control_dependencies([tf.group(tensors_in(batch)[:1])]):
                return step(batch)

        self.is_used = True
        return device.plain_python(step_after_its_batch)
