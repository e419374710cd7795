"""What the harness asks of a classifier, and how it compiles one."""

from __future__ import annotations

import keras

from ...callbacks.core.errors import BadInputError
from ..compat.private_names import is_probabilities
from ..data.signature import Signature


def compile_classifier(model: keras.Model, optimizer: keras.Optimizer | None) -> None:
    model.compile(
        optimizer=optimizer,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
        auto_scale_loss=False,
    )


def check_classifier(model: keras.Model, name: str, signature: Signature) -> None:
    """Refuse a model that does not turn such samples into a logit for each class."""
    classes, batch = len(signature.class_names), signature.blank(2)
    try:
        output = model(batch if signature.tokenizer else batch.astype("float32"))
    except ValueError as error:
        raise BadInputError(
            f"{name} cannot take samples of shape {signature.shape}: {error}"
        ) from None
    shape = getattr(output, "shape", None)
    if shape != (2, classes):
        raise BadInputError(
            f"{name} must return logits of shape (batch, {classes}). For a batch of 2 it "
            f"returns {type(output).__name__ if shape is None else tuple(shape)}."
        )
    if is_probabilities(output) or _ends_in_softmax(model):
        raise BadInputError(f"{name} must return logits. Remove its last activation.")


def _ends_in_softmax(model: keras.Model) -> bool:
    return any(isinstance(layer, keras.layers.Softmax) for layer in model.layers[-1:])
