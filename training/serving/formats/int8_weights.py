"""Finding the whole numbers in weights that were trained for int8."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEVELS = (127, 63)
_MOST_ERROR = 1e-3  # Of a level.


def as_int8(
    weights: NDArray[Any], channel_axes: tuple[int, ...]
) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return int8 values and a scale for each output channel, or None if that would lose anything.

    It works on the converter's result, since folding batch norm in only rescales each channel.
    """
    if weights.dtype != np.float32 or weights.ndim < 2:
        return None
    within = tuple(axis for axis in range(weights.ndim) if axis not in channel_axes)
    largest = np.abs(weights).max(axis=within, keepdims=True)
    for levels in _LEVELS:
        scales = np.where(largest > 0, largest / levels, 1).astype(np.float32)
        whole = np.rint(weights / scales)
        if np.abs(weights / scales - whole).max() < _MOST_ERROR:
            return whole.astype(np.int8), scales
    return None
