"""Building a model by name, and editing it as its config asks."""

from __future__ import annotations

import keras

from .config import ModelConfig


def build_model(
    config: ModelConfig, input_shape: tuple[int, ...], num_classes: int, *, training: bool = True
) -> keras.Model:
    """Return an uncompiled model that gives logits."""
    return config.build(input_shape, num_classes)
