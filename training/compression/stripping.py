"""A model without what only training needs."""

from __future__ import annotations

import keras

from ..models.manipulator import ModelManipulator
from .quantization import quantized_layers
from .quantized import FixedRange, Quantized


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
