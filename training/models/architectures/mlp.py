"""A stack of dense layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from ...fields.sections import Counts, Share
from .config import ModelConfig

if TYPE_CHECKING:
    import keras


class Mlp(ModelConfig):
    hidden: Counts = Field(default_factory=lambda: [128])
    """The widths of the hidden layers."""
    dropout: Share = 0.0
    """After each of them."""

    def build(self, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
        import keras

        stack = [keras.Input(input_shape), *dense_head(self.hidden, self.dropout, num_classes)]
        return keras.Sequential(stack, name="mlp")


def dense_head(hidden: list[int], dropout: float, num_classes: int) -> list[keras.Layer]:
    """Return the layers from features of any shape to logits."""
    from keras import layers

    stack = [layers.Flatten(name="flatten")]
    for number, units in enumerate(hidden, start=1):
        stack.append(layers.Dense(units, activation="relu", name=f"dense_{number}"))
        if dropout:
            stack.append(layers.Dropout(dropout, name=f"dropout_{number}"))
    if dropout and not hidden:
        stack.append(layers.Dropout(dropout, name="dropout"))
    return [*stack, layers.Dense(num_classes, name="logits")]
