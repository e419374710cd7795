"""Building a model and compiling it as a classifier."""

from __future__ import annotations

from collections.abc import Callable

import keras
import numpy as np

from ...callbacks.core.errors import BadInputError
from ..data.normalization import normalize_inside
from ..data.splits import Splits
from .config import ModelConfig
from .factory import build_model

MakeOptimizer = Callable[[list[keras.Variable]], keras.Optimizer]


def build_classifier(
    config: ModelConfig,
    data: Splits,
    make_optimizer: MakeOptimizer | None,
    seed: int,
    precision: str = "float32",
) -> keras.Model:
    """Return a compiled model whose first weights depend on the seed alone.

    With no `make_optimizer`, which is given the trainable weights, it is for inference.
    """
    keras.utils.set_random_seed(seed)
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    try:
        model = _build(config, data, training=make_optimizer is not None)
    finally:
        keras.config.set_dtype_policy(before)
    if data.feed.normalize.place == "model":
        normalize_inside(model, data.feed.normalize, data.train.first.dtype == np.uint8)
    model.compile(
        optimizer=make_optimizer and make_optimizer(model.trainable_weights),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
        auto_scale_loss=False,
    )
    return model


def _build(config: ModelConfig, data: Splits, training: bool) -> keras.Model:
    classes = len(data.class_names)
    model = build_model(config, data.input_shape, classes, training=training)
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
    return model


def _ends_in_softmax(model: keras.Model) -> bool:
    return any(isinstance(layer, keras.layers.Softmax) for layer in model.layers[-1:])
