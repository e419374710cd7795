"""Made-up images, for trying a model or timing it without any data."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ...fields.sections import Count, Counts
from ..config import DataConfig
from ..images import ImageFormat
from ..splits import Source
from ..stores import Store, StreamedSamples


class Synthetic(DataConfig):
    """Each class is a pattern of its own under noise, so there is something to learn."""

    samples: Count = 2000
    """In all the sets together."""
    classes: Annotated[Count, Field(ge=2)] = 10
    """Each is a pattern under noise."""
    shape: Annotated[Counts, Field(min_length=3, max_length=3)] = [32, 32, 3]  # noqa: RUF012
    """Height, width and channels."""

    def read(self) -> Source:
        store = _Patterns(tuple(self.shape), self.classes, self.image_format())
        samples = StreamedSamples.all_of(store, np.arange(self.samples) % self.classes)
        return Source(samples, None, [str(number) for number in range(self.classes)])


class _Patterns(Store):
    def __init__(self, shape: tuple[int, ...], classes: int, image_format: ImageFormat) -> None:
        self._shape, self._classes, self.format = shape, classes, image_format
        self.identity = f"synthetic {shape} {classes}"

    def raw(self, position: int) -> NDArray[Any]:
        pattern, noise = self._noise(0, position % self._classes), self._noise(1, position)
        return np.asarray(pattern // 2 + noise // 2)

    def _noise(self, *seed: int) -> NDArray[Any]:
        size = int(np.prod(self._shape))
        words = np.random.PCG64(seed).random_raw(-(-size // 8))  # Promised to stay the same.
        return np.asarray(words).view(np.uint8)[:size].reshape(self._shape)
