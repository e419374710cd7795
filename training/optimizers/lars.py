"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017), for large batches."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras import ops


@keras.saving.register_keras_serializable("fitrig")
class Lars(keras.optimizers.Optimizer):  # type: ignore[misc]
    """SGD with momentum, whose step for each kernel is in proportion to that kernel's norm.

    A kernel's gradient g, with the decay d, becomes `eta * |w| / (|g| + d * |w|) * (g + d * w)`.
    Biases and norms' weights get plain SGD with momentum.
    """

    def __init__(
        self,
        learning_rate: Any = 0.1,
        momentum: float = 0.9,
        eta: float = 0.001,
        weight_decay: float | None = None,
        name: str = "lars",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate, weight_decay=weight_decay, name=name, **kwargs
        )
        self.momentum = momentum
        self.eta = eta

    def build(self, variables: list[Any]) -> None:
        if not self.built:
            super().build(variables)
            self._velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        weights = ops.cast(variable, "float32")
        step = ops.cast(tf.convert_to_tensor(gradient), "float32")  # An embedding's is sparse.
        decay = (self.weight_decay or 0.0) if self._use_weight_decay(variable) else 0.0
        trust = 1.0
        if len(variable.shape) > 1:
            size, push = _norm(weights), _norm(step)
            trust = ops.where((size > 0) & (push > 0), self.eta * size / (push + decay * size), 1.0)
        step = ops.cast(learning_rate, "float32") * trust * (step + decay * weights)
        velocity = self._velocities[self._get_variable_index(variable)]
        self.assign(velocity, self.momentum * velocity + ops.cast(step, velocity.dtype))
        self.assign_sub(variable, velocity)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum, "eta": self.eta}

    def _apply_weight_decay(self, variables: list[Any]) -> None:
        """Here the decay is part of the step, and so is scaled with it."""


def _norm(values: Any) -> Any:
    return ops.sqrt(ops.sum(ops.square(values)))
