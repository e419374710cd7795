"""Writes a config as YAML, since the library depends on no YAML package."""

from __future__ import annotations

import json
import math
import re
from typing import Any, Mapping

from .json_files import plain

_BARE = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]*")
# Words that YAML 1.1 or 1.2 would not read as text.
_RESERVED = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


def to_yaml(config: Mapping[str, Any]) -> str:
    """Return text that YAML 1.1 and 1.2 both read back as `config`."""
    return _block(plain(config), "") or "{}\n"


def _block(mapping: Mapping[str, Any], indent: str) -> str:
    return "".join(
        f"{indent}{_inline(key)}:\n{_block(value, indent + '  ')}"
        if isinstance(value, dict) and value
        else f"{indent}{_inline(key)}: {_inline(value)}\n"
        for key, value in mapping.items()
    )


def _inline(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(k)}: {_inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, float):
        if not math.isfinite(value):
            return repr(value).replace("inf", ".inf").replace("nan", ".nan")
        # YAML 1.1 takes 1e-07 for text, and 1.0e-07 for a number.
        return repr(value) if "." in repr(value) else repr(value).replace("e", ".0e")
    if isinstance(value, str) and _BARE.fullmatch(value) and value.lower() not in _RESERVED:
        return value
    text = json.dumps(value, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
