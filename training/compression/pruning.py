"""Holding a model's least important weights at zero."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...callbacks.compat.layers import all_layers
from ...callbacks.core.errors import BadInputError
from .config import Sparsity
from .scopes import ignored_layers


class _Masked(keras.constraints.Constraint):  # type: ignore[misc]
    """A constraint that multiplies a weight by its mask.

    The optimizer applies this after each update, so it holds inside fused steps.
    """

    def __init__(self, kernel: keras.Variable) -> None:
        self.mask = tf.Variable(tf.ones(kernel.shape, tf.bool), trainable=False)
        self._own = kernel.constraint or (lambda values: values)

    def __call__(self, values: Any) -> tf.Tensor:
        values = tf.convert_to_tensor(self._own(values))
        return tf.where(self.mask, values, tf.zeros((), values.dtype))


class Pruner:
    """A model's masks, and where its schedule stands. Both carry on from one `fit` to the next.

    The masks are no weights of the model, so its checkpoints fit the model without them.

    Attributes:
        sparsity: The share of the kernels' weights that is masked.
        epochs: Whole epochs trained since the model was prepared.
        steps: Steps trained in the present epoch.
    """

    def __init__(self, model: keras.Model, entry: Sparsity) -> None:
        ignored = ignored_layers(model, entry.ignored_scopes)
        spared = {id(w) for x in all_layers(model) if id(x) in ignored for w in x.weights}
        self.params = entry.params
        self._kernels = [
            each
            for each in model.trainable_weights
            if "kernel" in each.name and id(each) not in spared
        ]
        if not self._kernels:
            raise BadInputError(f"{model.name} has no trainable kernel left to prune.")
        for kernel in self._kernels:
            if isinstance(kernel.constraint, _Masked):
                raise BadInputError("The model has been prepared already.")
            kernel.constraint = _Masked(kernel)
        self.sparsity, self.epochs, self.steps = 0.0, 0, 0
        self._level = 0.0

    def follow_schedule(self, steps_per_epoch: float | None) -> None:
        """Prune to the level that is due for the next step."""
        epochs = float(self.epochs)
        if self.params.update_per_optimizer_step and steps_per_epoch:
            steps = self.steps - self.steps % self.params.steps_between_updates
            epochs += min(steps / steps_per_epoch, 1)
        level = self.params.level_at(round(epochs, 9))
        if level > self._level:
            self._prune(level)

    def get_state(self) -> dict[str, Any]:
        masks = [np.packbits(kernel.constraint.mask.numpy()) for kernel in self._kernels]
        return {"epochs": self.epochs, "steps": self.steps, "level": self._level, "masks": masks}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.epochs, self.steps, self._level = state["epochs"], state["steps"], state["level"]
        self._set_masks(
            [
                np.unpackbits(packed, count=np.prod(kernel.shape)).astype(bool)
                for kernel, packed in zip(self._kernels, state["masks"], strict=True)
            ]
        )

    def _prune(self, level: float) -> None:
        """Mask the least important weights.

        One threshold holds for all the kernels, so some end up sparser than others.
        """
        sizes = [np.abs(kernel.numpy().astype(np.float32)).ravel() for kernel in self._kernels]
        if self.params.weight_importance == "normed_abs":
            sizes = [each / (np.sqrt(np.square(each).sum()) or 1) for each in sizes]
        importance = np.concatenate(sizes)
        count = round(level * len(importance))
        threshold = np.partition(importance, count - 1)[count - 1] if count else -1
        kept = importance >= threshold
        # Ties go by position, or a kernel that starts at zero would be lost whole.
        kept[np.flatnonzero(importance == threshold)[: count - np.count_nonzero(~kept)]] = False
        self._level = level
        self._set_masks(np.split(kept, np.cumsum([len(each) for each in sizes])[:-1]))

    def _set_masks(self, masks: list[Any]) -> None:
        for kernel, mask in zip(self._kernels, masks, strict=True):
            kernel.constraint.mask.assign(mask.reshape(kernel.shape))
            kernel.assign(np.where(mask.reshape(kernel.shape), kernel.numpy(), 0))
        self.sparsity = 1 - sum(map(np.count_nonzero, masks)) / sum(map(len, masks))
