"""The mean of several checkpoints' weights, with batch-norm statistics that suit it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from ...callbacks.backends import device
from ...callbacks.backends.clusters import cluster_of
from ...callbacks.backends.variables import view
from ...callbacks.compat.layers import all_layers
from ...callbacks.compat.patches import Patches
from ..compat.private_names import batch_moments
from .backends import backend

MOST_BATCHES = 500


def average_weights(model: keras.Model, loads: Iterable[Callable[[], None]]) -> None:
    """Leave in the model the mean of the weights that each load gives it.

    Whole numbers, such as quantized kernels, keep the last one's values.
    """
    weights = [weight for weight in model.weights if "float" in weight.dtype]
    totals, count = [np.zeros(weight.shape, np.float64) for weight in weights], 0
    for load in loads:
        load()
        count += 1
        for total, weight in zip(totals, weights, strict=True):
            total += view(weight).astype(np.float64)
    for total, weight in zip(totals, weights, strict=True):
        weight.assign(total / count)


def learning_batch_norms(model: keras.Model) -> list[keras.Layer]:
    """Return the layers whose statistics follow training. A frozen one's never have."""
    kind = keras.layers.BatchNormalization
    return [layer for layer in all_layers(model) if isinstance(layer, kind) and layer.trainable]


def recompute_statistics(model: keras.Model, batches: Iterable[Any]) -> None:
    """Set each batch norm's statistics to the mean and variance of its input over the batches.

    Batch norm runs as in training and all else as in inference, so dropout adds no variance.
    """
    layers = learning_batch_norms(model)
    if not layers:
        return
    seen: list[tuple[int, Any, Any, Any]] = []

    def listening(number: int, call: Callable[..., Any]) -> Callable[..., Any]:
        def listen(inputs: Any, training: Any = None, mask: Any = None) -> Any:
            values = keras.ops.cast(inputs, "float32")
            mean, variance = batch_moments(layers[number], values, mask)
            seen.append((number, _count(values, mask), mean, variance))
            return call(inputs, training=True, mask=mask)

        return listen

    def take_seen() -> list[tuple[int, Any, Any, Any]]:
        taken, seen[:] = list(seen), []
        return taken

    # For each layer: how many values each channel has had, their sum, and that of their squares.
    sums = [np.zeros((3, *layer.moving_mean.shape)) for layer in layers]
    with Patches() as patches:
        for number, layer in enumerate(layers):
            patches.set(layer, "call", listening(number, layer.call))
        run = backend.forward(model, take_seen)
        for batch in itertools.islice(batches, MOST_BATCHES):
            for number, *parts in run(keras.utils.unpack_x_y_sample_weight(batch)[0]):
                count, mean, variance = (device.view(part).astype(np.float64) for part in parts)
                sums[int(number)] += count * np.stack([mean**0, mean, variance + mean**2])
    for layer, own in zip(layers, sums, strict=True):
        count, total, squares = cluster_of(model).sum(own.ravel()).reshape(own.shape)
        if count.all():
            layer.moving_mean.assign(total / count)
            layer.moving_variance.assign(np.maximum(squares / count - (total / count) ** 2, 0))


def _count(values: Any, mask: Any) -> Any:
    if mask is not None:
        return keras.ops.sum(keras.ops.cast(mask, "float32"))
    return math.prod(keras.ops.cast(size, "float32") for size in keras.ops.shape(values))
