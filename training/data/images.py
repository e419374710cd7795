"""Bringing images of any size and kind into one shape."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import Notices, logger
from .class_folders import Listing
from .pixels import PixelRule, Pixels, Range

ENDINGS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
MOST_PIXELS = 8192 * 8192

_LARGEST_DEFAULT_SIDE = 224
_SAMPLES_FOR_A_RULE = 128
_FEWEST_LEVELS = 16
# Pillow's names for colour with 16 bits a channel, of which it keeps only the high bytes.
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """What an image is to become.

    Attributes:
        size: Height and width. None keeps them.
        channels: 1 or 3, for files.
        crops: Whether another aspect ratio is cut to its middle, or else stretched.
        rule: How deep and transparent files become bytes.
        awaits_rule: Whether `suited_to` is to choose the rule from the samples.
        pixel_range: The values of black and white, if that choice is not to look for them.
    """

    size: tuple[int, int] | None = None
    channels: int | None = None
    crops: bool = True
    rule: PixelRule = PixelRule()  # noqa: RUF009
    awaits_rule: bool = False
    pixel_range: Range | None = None

    @property
    def listing(self) -> Listing:
        reads_all = self.rule.reads_avif_and_links
        return Listing(
            tuple(e for e in ENDINGS if reads_all or e != ".avif"), follows_links=reads_all
        )

    def suited_to(self, read: Callable[[int], Any], count: int, first_name: str) -> ImageFormat:
        """Return this format with a size and a rule, taken from some files if it has none.

        Args:
            read: Returns a file's content by its position among `count` files.
            first_name: What an error calls the first file.
        """
        size = self.size or self._size_of(read(0), first_name)
        if not self.awaits_rule:
            return dataclasses.replace(self, size=size)
        rule = PixelRule.suiting(self._some_that_need_a_rule(read, count), self.pixel_range)
        for kind in (
            k for k in ("integers", "floats") if getattr(rule, k) and not self.pixel_range
        ):
            message = "fitrig: in images of %s, %g is read as black and %g as white."
            logger.warning(message + " data.pixel_range sets that.", kind, *rule.range_of(kind))
        return dataclasses.replace(self, size=size, rule=rule, awaits_rule=False)

    def decode(self, content: bytes, name: str) -> NDArray[Any]:
        """Return a file's pixels as opaque bytes, the right way up."""
        with self._opened(content, name) as file:
            image: Image.Image = file
            if _needs_a_rule(file):
                image = _by_rule(self.rule, _pixels_of(file, content), name)
            else:
                ImageOps.exif_transpose(file, in_place=True)
            image = image if image.mode == self._mode else image.convert(self._mode)
            pixels = np.asarray(self._resized(image))
        return pixels.reshape(*pixels.shape[:2], -1)

    def suits_any_decoder(self, content: bytes, name: str) -> bool:
        """Return whether a file's pixels are the same without the rule. It reads the header."""
        with self._opened(content, name) as file:
            return not _needs_a_rule(file)

    def fit(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return an image of bytes or floats, with any number of channels, in this size."""
        if self.size is None or array.ndim != 3 or array.shape[:2] == self.size:
            return array
        planes = (Image.fromarray(np.ascontiguousarray(p)) for p in np.moveaxis(array, -1, 0))
        return np.stack([np.asarray(self._resized(plane)) for plane in planes], axis=-1)

    @property
    def _mode(self) -> str:
        return "L" if self.channels == 1 else "RGB"

    @contextlib.contextmanager
    def _opened(self, content: Any, name: str) -> Iterator[ImageFile.ImageFile]:
        try:
            with Image.open(io.BytesIO(content)) as file:
                if self.size is not None:  # A JPEG decodes much faster at a fraction of its size.
                    file.draft(self._mode, (max(self.size),) * 2)
                if file.width * file.height > MOST_PIXELS:
                    raise ValueError(
                        f"it has {file.width:,} by {file.height:,} pixels, and the limit is "
                        f"{MOST_PIXELS / 1e6:.0f} million. Save a smaller copy"
                    )
                yield file
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            is_unknown = isinstance(error, UnidentifiedImageError)
            problem = "it is empty, or no image that Pillow can read" if is_unknown else error
            message = f"Cannot decode the image {name}: {str(problem).rstrip('.')}."
            raise BadInputError(message) from None

    def _size_of(self, content: Any, name: str) -> tuple[int, int]:
        """Return a file's height and width, unless it is large."""
        largest = (_LARGEST_DEFAULT_SIDE, _LARGEST_DEFAULT_SIDE)
        with dataclasses.replace(self, size=(2 * largest[0],) * 2)._opened(content, name) as file:
            if max(file.size) > _LARGEST_DEFAULT_SIDE:
                return largest
            ImageOps.exif_transpose(file, in_place=True)
            return file.height, file.width

    def _some_that_need_a_rule(self, read: Callable[[int], Any], count: int) -> Iterator[Pixels]:
        for position in np.linspace(0, count - 1, min(count, _SAMPLES_FOR_A_RULE), dtype=int):
            # A file that cannot be read is named when training reaches it.
            with contextlib.suppress(BadInputError):
                content = read(int(position))
                with self._opened(content, "") as file:
                    if _needs_a_rule(file):
                        yield _pixels_of(file, content)

    def _resized(self, image: Image.Image) -> Image.Image:
        if self.size is None or image.size == self.size[::-1]:
            return image
        size, bilinear = self.size[::-1], Image.Resampling.BILINEAR
        return ImageOps.fit(image, size, bilinear) if self.crops else image.resize(size, bilinear)


def _needs_a_rule(file: ImageFile.ImageFile) -> bool:
    return file.mode[0] in "IF" or file.has_transparency_data or _is_deep_colour(file)


def _is_deep_colour(file: ImageFile.ImageFile) -> bool:
    return bool(file.tile and _DEEP_COLOUR.search(str(file.tile[0].args)))


def _pixels_of(file: ImageFile.ImageFile, content: Any) -> Pixels:
    is_deep_colour = _is_deep_colour(file)
    ImageOps.exif_transpose(file, in_place=True)
    if file.mode[0] in "IF":
        return Pixels(np.asarray(file)[..., None])
    if is_deep_colour:
        values, opaque = np.asarray(file).astype(np.uint16) << 8 | _low_bytes(content), 65535
    else:
        values, opaque = np.asarray(file if file.mode == "RGBA" else file.convert("RGBA")), 255
    has_opacity = values.shape[-1] == 4 and values[..., 3].min() < opaque
    return Pixels(values[..., :3], values[..., 3:] / np.float32(opaque) if has_opacity else None)


def _low_bytes(content: Any) -> NDArray[Any]:
    """Decode 16-bit colour with the other byte order, so that Pillow keeps the low bytes."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(swapped, argument))
        is_a_mode = isinstance(argument, str) and _DEEP_COLOUR.fullmatch(argument)
        return argument[:-1] + other[argument[-1]] if is_a_mode else argument

    with Image.open(io.BytesIO(content)) as file:
        file.tile = [tile._replace(args=swapped(tile.args)) for tile in file.tile]
        ImageOps.exif_transpose(file, in_place=True)
        return np.asarray(file)


def _by_rule(rule: PixelRule, pixels: Pixels, name: str) -> Image.Image:
    values = rule.apply(pixels)
    levels = int(np.ptp(values)) + 1
    is_foreseen = pixels.kind == "bytes" or getattr(rule, pixels.kind) is not None
    if pixels.kind != "bytes" and (levels == 1 or not is_foreseen):
        low, high = np.nanmin(pixels.values), np.nanmax(pixels.values)
        black, white = rule.range_of(pixels.kind)
        if is_foreseen:
            is_lost = high <= black or low >= white
        else:
            is_lost = levels < _FEWEST_LEVELS or low < black - white or high > 2 * white
        if is_lost and low < high:
            raise ValueError(
                f"its picture would be lost. It has values from {low:g} to {high:g}, where "
                f"{black:g} is black and {white:g} white. Convert it, or set data.pixel_range"
            )
    if levels == 1 and any(np.ptp(e) > 0 for e in pixels if e is not None):
        message = f"the image {name} becomes one flat colour under its data set's {rule}."
        _notices(rule).warn("flat", message + " Others may too.")
    return Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)


@functools.cache
def _notices(rule: PixelRule) -> Notices:
    return Notices()
