"""The mean of several checkpoints' weights, with batch-norm statistics that suit it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...callbacks.harness_api import Patches, all_layers
from ..compat.private_names import batch_moments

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
            total += weight.numpy().astype(np.float64)
    for total, weight in zip(totals, weights, strict=True):
        weight.assign(total / count)


def learning_batch_norms(model: keras.Model) -> list[keras.Layer]:
    """Return the layers whose statistics follow training. A frozen one's never have."""
    kind = keras.layers.BatchNormalization
    return [layer for layer in all_layers(model) if isinstance(layer, kind) and layer.trainable]


def recompute_statistics(model: keras.Model, batches: tf.data.Dataset) -> None:
    """Set each batch norm's statistics to the mean and variance of its input over the batches.

    Batch norm runs as in training and all else as in inference, so dropout adds no variance.
    """
    layers = learning_batch_norms(model)
    if not layers:
        return
    seen: list[tuple[int, Any, Any, Any]] = []

    def listening(number: int, call: Callable[..., Any]) -> Callable[..., Any]:
        def listen(inputs: Any, training: Any = None, mask: Any = None) -> Any:
            values = tf.cast(inputs, tf.float32)
            mean, variance = batch_moments(layers[number], values, mask)
            count = tf.size(values, tf.int64) if mask is None else tf.math.count_nonzero(mask)
            seen.append((number, count, mean, variance))
            return call(inputs, training=True, mask=mask)

        return listen

    def moments(batch: Any) -> list[tuple[int, Any, Any, Any]]:
        seen.clear()
        model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=False)
        return list(seen)

    run = moments if model.run_eagerly else tf.function(moments, reduce_retracing=True)
    sums: dict[int, list[Any]] = {}
    with Patches() as patches:
        for number, layer in enumerate(layers):
            patches.set(layer, "call", listening(number, layer.call))
        for batch in batches.take(MOST_BATCHES):
            for number, *parts in run(batch):
                count, mean, variance = (np.asarray(part, np.float64) for part in parts)
                terms = (count, count * mean, count * (variance + mean**2))
                before = sums.get(int(number), [0.0] * 3)
                sums[int(number)] = [a + b for a, b in zip(before, terms, strict=True)]
    for number, (count, total, squares) in sums.items():
        layers[number].moving_mean.assign(total / count)
        layers[number].moving_variance.assign(np.maximum(squares / count - (total / count) ** 2, 0))
