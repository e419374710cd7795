"""The layers that fit images to a network. They have no weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops


class Preprocess(keras.Layer):  # type: ignore[misc]
    """Makes three channels of one, reverses them if asked, and then scales and shifts each."""

    def __init__(
        self, scale: Sequence[float], offset: Sequence[float], bgr: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        self.scale, self.offset, self.bgr = tuple(scale), tuple(offset), bgr

    def call(self, images: Any) -> Any:
        if images.shape[-1] == 1:
            images = ops.repeat(images, 3, axis=-1)
        elif self.bgr:
            images = ops.flip(images, axis=-1)
        scale, offset = (ops.cast(list(each), images.dtype) for each in (self.scale, self.offset))
        return images * scale + offset

    def compute_output_shape(self, shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*shape[:-1], 3)

    def get_config(self) -> dict[str, Any]:
        own = {"scale": list(self.scale), "offset": list(self.offset), "bgr": self.bgr}
        return {**super().get_config(), **own}


class PadChannels(keras.Layer):  # type: ignore[misc]
    """Appends `count` channels of zeros."""

    def __init__(self, count: int, axis: int = -1, **options: Any) -> None:
        super().__init__(**options)
        self.count, self.axis = count, axis

    def call(self, images: Any) -> Any:
        # Not `pad`: oneDNN fuses that into the convolution as if it padded height and width only.
        shape = list(ops.shape(images))
        shape[self.axis] = self.count
        return ops.concatenate([images, ops.zeros(shape, images.dtype)], self.axis)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "count": self.count, "axis": self.axis}


for _layer in (Preprocess, PadChannels):
    keras.saving.register_keras_serializable("fitrig")(_layer)
