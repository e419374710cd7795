"""Counting each output's own loss by its samples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ...callbacks.runtime.metrics import output_losses
from ...callbacks.runtime.patches import Patches


def weight_by_samples(model: keras.Model, patches: Patches, samples: Callable[[], Any]) -> None:
    """Keras weights them by the static batch size, which is mostly unknown.

    A short last batch, or a replica's empty share of one, then counts as much as a whole batch.
    """

    def weighted(update: Callable[..., Any]) -> Callable[..., Any]:
        return lambda value, sample_weight=None: update(value, sample_weight=samples())

    for mean in output_losses(model):
        patches.set(mean, "update_state", weighted(mean.update_state))


def rows_in(batch: Any) -> tf.Tensor:
    return tf.shape(next(leaf for leaf in keras.tree.flatten(batch) if leaf is not None))[0]
