"""Taking numbers and mappings out of a run's JSON, which a user or a crash may have spoilt."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def number(value: Any) -> float | None:
    """Return the number that a value in strict JSON stands for, or None if it is not one."""
    if type(value) in (int, float) or value in _NOT_FINITE:
        with contextlib.suppress(OverflowError):
            return float(value)
    return None


def finite(value: Any) -> float | None:
    found = number(value)
    return found if found is not None and math.isfinite(found) else None


def section(mapping: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return the mapping under a key. A user's own config may have anything there."""
    value = mapping.get(key)
    return value if isinstance(value, Mapping) else {}


def numbers_in(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    return {prefix + key: n for key, value in mapping.items() if (n := number(value)) is not None}
