"""Keras's logs as Python's own numbers."""

from __future__ import annotations

from numbers import Real
from typing import Any, Mapping

from .devices import device


def plain_logs(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers in the logs, flattened as Keras flattens them. An array becomes a list."""
    plain = {}
    for key, value in logs.items():
        if isinstance(value, dict):
            plain.update(plain_logs(value))
        elif (number := plain_value(value)) is not None:
            plain[key] = number
    return plain


def plain_value(value: Any) -> Any:
    """Return a number as Python's own, an array of numbers as a list, and all else as None."""
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, Real):
        return float(value)
    if not hasattr(value, "shape"):
        return None
    array = device.view(value)
    return None if array.dtype.kind in "cOSU" else array.astype(float).tolist()
