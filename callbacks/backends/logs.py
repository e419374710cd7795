"""Keras's logs as Python's own numbers."""

from __future__ import annotations

from numbers import Real
from typing import Any, Mapping

from . import device

_MOST_CLASSES = 100_000


def plain_logs(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers in the logs, flattened as Keras flattens them. An array becomes a list."""
    plain = {}
    for key, value in logs.items():
        if isinstance(value, dict):
            plain.update(plain_logs(value))
        elif (number := plain_value(value)) is not None:
            plain[key] = number
    return plain


def epoch_numbers(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Return an epoch's logs as numbers. A metric with a value for each class becomes a list."""
    numbers = {}
    for key, value in logs.items():
        if len(getattr(value, "shape", ())) <= 1 and (number := plain_value(value)) is not None:
            is_list = isinstance(number, list)
            if not is_list or 0 < len(number) <= _MOST_CLASSES:
                numbers[key] = number if is_list else float(number)
    return numbers


def plain_value(value: Any) -> Any:
    """Return a number as Python's own, an array of numbers as a list, and all else as None."""
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, (list, tuple)) and all(isinstance(each, Real) for each in value):
        return [float(each) for each in value]
    if not hasattr(value, "shape"):
        return None
    array = device.view(value)
    return None if array.dtype.kind in "cOSU" else array.astype(float).tolist()
