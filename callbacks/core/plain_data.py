"""Turning the objects among a script's hyperparameters into a small amount of plain data."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
import numbers
import re
import types
import zlib
from argparse import Namespace
from collections import abc
from typing import Any, Mapping

import numpy as np

_MOST_IN_AN_ARRAY = 100
_MOST_IN_A_CONTAINER = 10_000  # With all that its members hold.
_LONGEST_TEXT = 10_000
_DEEPEST = 30


def plain_data(value: Any) -> Any:
    """Return a value in JSON's types.

    An object with fields becomes a dict, a function its name, and any other object its text without
    any address. A large array, container or text becomes a line that describes it, and so does a
    reference to a container that holds it.
    """
    if isinstance(value, dict):  # One large value must not cost the record of all the others.
        return {_key(key): _plain(item, (id(value),))[0] for key, item in value.items()}
    return _plain(value, ())[0]


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the fields of a mapping or of a config object, or None for any other value."""
    kind = type(value)
    if isinstance(value, abc.Mapping):
        return value
    if isinstance(value, type):
        return None
    if isinstance(value, (Namespace, types.SimpleNamespace)):
        return vars(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        names = list(value._fields)
    elif hasattr(kind, "__fields_set__"):  # A pydantic model yields its fields, extra ones too.
        return dict(iter(value))
    elif hasattr(kind, "keys") and hasattr(kind, "__getitem__") and not hasattr(kind, "shape"):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118 - it is no dict.
    else:
        return None
    return {name: getattr(value, name, None) for name in names}


def _plain(value: Any, around: tuple[int, ...]) -> tuple[Any, int]:
    """Return the plain value, and how many numbers and texts it holds.

    Args:
        around: The ids of the containers that the value is inside.
    """
    try:
        return _converted(value, around)
    except Exception:  # Such as a closed file, or a tensor with no values. It is only a record.
        return f"(a {type(value).__name__})", 1


def _converted(value: Any, around: tuple[int, ...]) -> tuple[Any, int]:
    if isinstance(value, enum.Enum):
        return _plain(value.value, around)
    if value is None or isinstance(value, bool):
        return value, 1
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value), 1
    kind = type(value).__name__
    if id(value) in around or len(around) > _DEEPEST:
        return f"(a {kind} that holds itself)" if id(value) in around else f"(a deep {kind})", 1
    if _is_array(value):
        if math.prod(value.shape) > _MOST_IN_AN_ARRAY:
            return _described_array(value), 1
        return _plain(value.tolist(), (*around, id(value)))
    if isinstance(value, functools.partial):
        bound = {"function": value.func, "arguments": value.args, **value.keywords}
        return _plain(bound, (*around, id(value)))
    fields = fields_of(value)
    is_text = isinstance(value, (str, bytes, bytearray, range))
    if fields is None and (is_text or not isinstance(value, (abc.Sequence, abc.Set))):
        return _short(value if type(value) is str else _text_of(value)), 1
    members = value if fields is None else fields.values()
    items, total = [], 0
    for member in sorted(members, key=str) if isinstance(value, abc.Set) else members:
        item, count = _plain(member, (*around, id(value)))
        items.append(item)
        total += count
        if total > _MOST_IN_A_CONTAINER:
            return f"(a {kind} of {len(members):,} items)", 1
    return items if fields is None else dict(zip(map(_key, fields), items)), total or 1


def name_of(value: Any) -> str:
    """Return the name of a function, a class or a module, or else the name of a value's class."""
    return str(getattr(value, "__name__", None) or type(value).__name__)


def _text_of(value: Any) -> str:
    if inspect.isroutine(value) or isinstance(value, (type, types.ModuleType)):
        return name_of(value)
    if hasattr(value, "get_config"):  # The text of a Keras object has its automatic name.
        return f"(a {type(value).__name__})"
    return re.sub(r" at 0x[0-9A-Fa-f]+", "", str(value))


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "tolist") and hasattr(type(value), "shape")


def _described_array(array: Any) -> str:
    """Describe an array. The checksum of one in the host's memory shows when it has changed."""
    has_numbers = isinstance(array, np.ndarray) and not array.dtype.hasobject
    checksum = ""
    if has_numbers:
        checksum = f", CRC-32 {zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data):08x}"
    return f"(an array of {array.dtype}, shape {tuple(array.shape)}{checksum})"


def _key(key: Any) -> str:
    return _short(str(key))


def _short(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    checksum = zlib.crc32(text.encode("utf-8", "surrogatepass"))
    return f"(a text of {len(text):,} characters, CRC-32 {checksum:08x})"
