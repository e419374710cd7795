"""How images with more than 8 bits, or with transparency, become bytes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Range = tuple[float, float]

_USUAL_WHITES = {"integers": (255, 1023, 4095, 16383, 65535), "floats": (1, 255, 65535)}
_LEAST_SHARE_USED = 0.25
_LIGHT = 2 / 3


class Pixels(NamedTuple):
    """An image's values as its file holds them, and each pixel's opacity from 0 to 1, if any."""

    values: NDArray[Any]
    opacity: NDArray[Any] | None = None

    @property
    def kind(self) -> str:
        if self.values.dtype == np.uint8:
            return "bytes"
        return "floats" if self.values.dtype.kind == "f" else "integers"


class PixelRule(NamedTuple):
    """One rule for all the images of a data set, so that equal values stay equal.

    Attributes:
        integers: The values of black and of white in files of 16 or 32 bits; None if the data set
            has none.
        floats: The same for files of floats.
        background: The grey, from 0 to 255, that shows where an image is transparent. With None,
            transparency is ignored.
        reads_avif_and_links: Whether a folder's AVIF files and linked folders are part of the set.
    """

    integers: Range | None = None
    floats: Range | None = None
    background: int | None = 255
    reads_avif_and_links: bool = True

    @classmethod
    def suiting(cls, images: Iterable[Pixels], given: Range | None) -> PixelRule:
        """Return a rule that keeps the pictures of some samples. A `given` range is not sought."""
        seen: dict[str, list[float]] = {kind: [] for kind in _USUAL_WHITES}
        brightness = []
        for image in images:
            finite = image.values[np.isfinite(image.values)] if image.kind != "bytes" else ()
            if len(finite):
                seen[image.kind] += [float(np.min(finite)), float(np.max(finite))]
            if image.opacity is not None and image.opacity.any() and image.opacity.min() < 1:
                shown = np.average(image.values.mean(axis=-1), weights=image.opacity[..., 0])
                brightness.append(shown / (255 if image.kind == "bytes" else 65535))
        ranges = (given or _range_for(values, kind) for kind, values in seen.items())
        is_light = bool(brightness) and np.mean(brightness) > _LIGHT
        return cls(next(ranges), next(ranges), background=0 if is_light else 255)

    def range_of(self, kind: str) -> Range:
        return getattr(self, kind) or (0, 1 if kind == "floats" else 65535)

    def apply(self, image: Pixels) -> NDArray[Any]:
        """Return opaque bytes. A value that is not a number is black."""
        values = image.values.astype(np.float32)
        if image.kind != "bytes":
            black, white = self.range_of(image.kind)
            values -= black
            values *= 255 / (white - black)
            np.nan_to_num(values, copy=False).clip(0, 255, out=values)
        if image.opacity is not None and self.background is not None:
            values -= self.background
            values *= image.opacity
            values += self.background
        return np.asarray(values.round(out=values), np.uint8)


def _range_for(values: list[float], kind: str) -> Range | None:
    """Return a usual range, such as that of 12 bits, if the values fill enough of it."""
    if not values:
        return None
    low, high = min(values), max(values)
    white = next((each for each in _USUAL_WHITES[kind] if high <= each), None)
    if white and low >= 0 and (low == high or high - low >= _LEAST_SHARE_USED * white):
        return 0, white
    return (low, high) if low < high else (min(low, 0), max(high, 0))
