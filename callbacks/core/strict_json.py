"""JSON that any parser reads: a non-finite number is "NaN", "Infinity" or "-Infinity"."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
from argparse import Namespace
from typing import Any, Mapping

_ENCODER = json.JSONEncoder(allow_nan=False)


def plain(value: Any) -> Any:
    """Return `value` in JSON's own types. What has no such form becomes its text."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Namespace):
        return plain(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return {field.name: plain(getattr(value, field.name)) for field in fields}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return plain(value.tolist())
    return str(value)


def dumps(value: Any, indent: int | None = None) -> str:
    """Return strict JSON text."""
    if indent is None:
        try:
            return _ENCODER.encode(value)  # Most rows are plain already, and this is far faster.
        except (TypeError, ValueError):
            pass
    return json.dumps(_spell_out(plain(value)), indent=indent, allow_nan=False)


def _spell_out(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_out(item) for item in value]
    return value
