"""Building a model and compiling it as a classifier."""

from __future__ import annotations

import keras

from ...callbacks.core.errors import BadInputError
from ..data.splits import Splits
from .config import ModelConfig


def build_classifier(
    config: ModelConfig,
    data: Splits,
    optimizer: keras.Optimizer | None,
    seed: int,
    precision: str = "float32",
) -> keras.Model:
    """Return a compiled model whose first weights depend on the seed alone."""
    keras.utils.set_random_seed(seed)
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    try:
        return _build(config, data, optimizer)
    finally:
        keras.config.set_dtype_policy(before)


def _build(config: ModelConfig, data: Splits, optimizer: keras.Optimizer | None) -> keras.Model:
    classes = len(data.class_names)
    model = config.build(data.input_shape, classes)
    try:
        output = model(keras.ops.zeros((2, *data.input_shape)))
    except ValueError as error:
        raise BadInputError(
            f"{config.name} cannot take samples of shape {data.input_shape}: {error}"
        ) from None
    shape = getattr(output, "shape", None)
    if shape != (2, classes):
        raise BadInputError(
            f"{config.name} must return logits of shape (batch, {classes}). For a batch of 2 it "
            f"returns {type(output).__name__ if shape is None else tuple(shape)}."
        )
    if hasattr(output, "_keras_logits") or _ends_in_softmax(model):
        raise BadInputError(f"{config.name} must return logits. Remove its last activation.")
    model.compile(
        optimizer=optimizer,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
    )
    return model


def _ends_in_softmax(model: keras.Model) -> bool:
    return any(isinstance(layer, keras.layers.Softmax) for layer in model.layers[-1:])
