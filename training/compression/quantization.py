"""Making a model train for int8, and stripping it for serving of what only training needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from ...callbacks.compat.layers import all_layers
from ...callbacks.compat.patches import Patches
from ...callbacks.core.errors import BadInputError
from ..compat.graph import Graph, require_graph
from ..models.editing.manipulator import ModelManipulator
from .config import Quantization
from .quantized import QUANTIZABLE, FixedRange, Quantized
from .scopes import ignored_layers


def quantize(model: keras.Model, entry: Quantization) -> keras.Model:
    """Return a model with the same layers, and a `Quantized` around each that has a kernel."""
    require_graph(model, "quantization")
    ignored = ignored_layers(model, entry.ignored_scopes)
    called = [call.layer for call in Graph(model).calls if call.layer is not None]
    chosen = {id(layer) for layer in called if id(layer) not in ignored and _is_chosen(layer)}
    if not chosen:
        raise BadInputError(f"{model.name} has no dense layer or convolution left to quantize.")
    levels = 63 if entry.params.overflow_fix else 127

    def wrapped(layer: keras.Layer) -> keras.Layer:
        return Quantized(layer, levels) if id(layer) in chosen else layer

    manipulator = ModelManipulator(model)
    return manipulator.replace(wrapped, layer_type=QUANTIZABLE, keep_weights=False).model


def calibrate(model: keras.Model, batches: Iterable[Any], samples: int) -> None:
    """Set each range to the mean, over batches of inputs, of the float model's extremes."""
    seen: list[tuple[Quantized, list[Any]]] = [(layer, []) for layer in quantized_layers(model)]
    count = 0
    with Patches() as patches:
        for layer, extremes in seen:
            patches.set(layer, "listener", extremes.append)
        for batch in batches:
            model(batch, training=False)
            count += len(keras.tree.flatten(batch)[0])
            if count >= samples:
                break
    if not count:
        raise BadInputError("The calibration data has no samples.")
    for layer, extremes in seen:
        if not np.isfinite(extremes).all():
            raise BadInputError(f"In calibration, {layer.name!r} gets a NaN or an infinity.")
        layer.range.assign(np.mean(extremes, axis=0))


def quantized_layers(model: keras.Model) -> list[Quantized]:
    return [layer for layer in all_layers(model) if isinstance(layer, Quantized)]


def _is_chosen(layer: keras.Layer) -> bool:
    """Refuse a layer with a kernel that cannot be rounded. One with none stays in floats."""
    if isinstance(layer, Quantized):
        raise BadInputError("The model has been prepared already.")
    is_plain = type(layer) in QUANTIZABLE and isinstance(layer.kernel, keras.Variable)
    if is_plain and layer.activity_regularizer is None and not layer.quantization_mode:
        return True
    if any(np.count_nonzero(np.array(weight.shape) > 1) > 1 for weight in layer.weights):
        raise BadInputError(
            f"quantization cannot train the {type(layer).__name__} {layer.name!r}: it takes plain "
            "dense layers and convolutions. Put it in ignored_scopes, or quantize after training "
            "with `fitrig export --int8`."
        )
    return False


def for_serving(model: keras.Model, keeps_ranges: bool) -> keras.Model:
    """Return a model with plain layers, whose kernels are rounded. The one given stays as it is.

    Args:
        keeps_ranges: Whether the layers' inputs are still rounded, for a runtime with int8.
    """
    if not quantized_layers(model):
        return model
    kernels = []

    def plain(old: Quantized) -> list[keras.Layer]:
        new = type(old.layer).from_config(old.layer.get_config())
        kernels.append((new, old.rounded_kernel()))
        rounding = FixedRange(*old.range.numpy().tolist(), name=f"{old.name}_range")
        return [rounding, new] if keeps_ranges else [new]

    stripped = ModelManipulator(model).replace(plain, layer_type=Quantized).model
    for layer, kernel in kernels:
        layer.kernel.assign(kernel)
    return stripped
