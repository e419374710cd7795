"""A few convolutions with batch normalization."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from pydantic import Field, model_validator

from ....callbacks.core.errors import BadInputError
from ...fields.sections import Counts, Share, key_error
from .config import ModelConfig
from .mlp import dense_head

if TYPE_CHECKING:
    import keras


class SmallCnn(ModelConfig):
    filters: Counts = Field(default_factory=lambda: [16, 48])
    """The channels of each pooled stage."""
    repeats: Counts = Field(default_factory=list)
    """Each stage's convolutions. By default, one."""
    hidden: Counts = Field(default_factory=lambda: [128])
    """The widths of the hidden dense layers."""
    dropout: Share = 0.2
    """After each of those."""

    @model_validator(mode="after")
    def _one_for_each_stage(self) -> SmallCnn:
        if self.repeats and len(self.repeats) != len(self.filters):
            raise key_error("repeats", f"needs a number for each of {len(self.filters)} filters")
        return self

    def build(self, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
        import keras
        from keras import layers

        if len(input_shape) != 3:
            raise BadInputError(
                f"small_cnn needs images (height, width, channels), and a sample has the shape "
                f"{input_shape}. Try --model.name=mlp."
            )
        stack = [keras.Input(input_shape)]
        number = 0
        for filters, repeats in zip(
            self.filters, self.repeats or itertools.repeat(1), strict=False
        ):
            for left in reversed(range(repeats)):
                number += 1
                stack += [
                    layers.Conv2D(
                        filters, 3, padding="same", use_bias=False, name=f"conv_{number}"
                    ),
                    # Keras's momentum of 0.99 leaves the statistics of a short run far behind.
                    layers.BatchNormalization(momentum=0.9, name=f"norm_{number}"),
                    *([] if left else [layers.MaxPooling2D(padding="same", name=f"pool_{number}")]),
                    layers.ReLU(name=f"relu_{number}"),
                ]
        stack += dense_head(self.hidden, self.dropout, num_classes)
        return keras.Sequential(stack, name="small_cnn")
