"""State as strict JSON and arrays. There is no pickle, so that loading runs no code."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np


def encode(value: Any, arrays: list[Any]) -> Any:
    """Return `value` in JSON's types. Its arrays are added to `arrays`, and named by position."""
    if isinstance(value, np.generic) and not isinstance(value, (float, str)):
        return {"$scalar": encode(np.asarray(value), arrays)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufV":
        arrays.append(value)
        return {"$array": len(arrays) - 1, "dtype": value.dtype.name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(float(value))}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item, arrays) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: encode(item, arrays) for key, item in value.items()}
    raise TypeError(
        f"A checkpoint cannot hold a {type(value).__name__}. State is made of numbers, text, None, "
        "NumPy arrays, lists, and dicts with text as keys."
    )


def decode(value: Any, array: Callable[[int], Any]) -> Any:
    """Undo `encode`. Tuples come back as lists."""
    if isinstance(value, list):
        return [decode(item, array) for item in value]
    if not isinstance(value, dict):
        return value
    if "$float" in value:
        return float(value["$float"])
    if "$scalar" in value:
        return decode(value["$scalar"], array)[()]
    if "$array" in value:
        return array(value["$array"]).view(value["dtype"])
    return {key: decode(item, array) for key, item in value.items()}
