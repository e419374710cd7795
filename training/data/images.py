"""Bringing images of any size and kind into one shape."""

from __future__ import annotations

import dataclasses
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ...callbacks.harness_api import BadInputError

ENDINGS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)

_LARGEST_DEFAULT_SIDE = 224


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """What an image is to become.

    Attributes:
        size: Height and width. None keeps them.
        channels: 1 or 3, for files.
        crops: Whether another aspect ratio is cut to its middle, or else stretched.
    """

    size: tuple[int, int] | None = None
    channels: int | None = None
    crops: bool = True

    def sized_like(self, content: bytes, name: str) -> ImageFormat:
        """Return this format with a size: if it has none, that of a file, unless that is large."""
        size = self.size or self.decode(content, name).shape[:2]
        if self.size is None and max(size) > _LARGEST_DEFAULT_SIDE:
            size = (_LARGEST_DEFAULT_SIDE, _LARGEST_DEFAULT_SIDE)
        return dataclasses.replace(self, size=(size[0], size[1]))

    def decode(self, content: bytes, name: str) -> NDArray[Any]:
        """Return a file's pixels as bytes, the right way up. Transparency is dropped."""
        mode = "L" if self.channels == 1 else "RGB"
        try:
            with Image.open(io.BytesIO(content)) as file:
                if self.size is not None:  # A JPEG decodes much faster at a fraction of its size.
                    file.draft(mode, (max(self.size),) * 2)
                ImageOps.exif_transpose(file, in_place=True)
                image: Image.Image = file
                if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGBA") if "transparency" in image.info else image
                image = image if image.mode == mode else image.convert(mode)
                pixels = np.asarray(self._resized(image))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            is_unknown = isinstance(error, UnidentifiedImageError)
            problem = "it is empty, or not an image" if is_unknown else error
            raise BadInputError(f"Cannot decode the image {name}: {problem}.") from None
        return pixels.reshape(*pixels.shape[:2], -1)

    def fit(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return an image of bytes or floats, with any number of channels, in this size."""
        if self.size is None or array.ndim != 3 or array.shape[:2] == self.size:
            return array
        planes = (Image.fromarray(np.ascontiguousarray(p)) for p in np.moveaxis(array, -1, 0))
        return np.stack([np.asarray(self._resized(plane)) for plane in planes], axis=-1)

    def _resized(self, image: Image.Image) -> Image.Image:
        if self.size is None or image.size == self.size[::-1]:
            return image
        size, bilinear = self.size[::-1], Image.Resampling.BILINEAR
        return ImageOps.fit(image, size, bilinear) if self.crops else image.resize(size, bilinear)
