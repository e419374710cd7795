"""Keeping passwords and keys out of the configs and command lines that a run records."""

from __future__ import annotations

import re
from typing import Any, Sequence

_HIDDEN = "(hidden)"
_SECRET_KEY = re.compile(
    r"(^|_)((api|access|secret|private|wandb)_?key|token|pass(word|wd|phrase)|secret|credentials?"
    r"|authorization)$"
)
# In a text model these name a piece of the vocabulary.
_VOCABULARY_KEY = re.compile(r"(^|_)(pad|unk|bos|eos|cls|sep|mask|per)_token$")
_PASSWORD_IN_URL = re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)")


def without_secrets(value: Any) -> Any:
    """Return plain data with URLs' passwords, and values of keys such as `api_key`, hidden."""
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, str):
        return _PASSWORD_IN_URL.sub(rf"\1{_HIDDEN}", value)
    if not isinstance(value, dict):
        return value
    return {key: _HIDDEN if _is_secret(key) else without_secrets(v) for key, v in value.items()}


def arguments_without_secrets(arguments: Sequence[str]) -> list[str]:
    """Return a command line with the values of flags such as `--api_key` hidden."""
    shown = []
    for before, argument in zip(["", *arguments], arguments):
        key, equals, text = argument.partition("=")
        inner_keys = re.findall(r"([\w.-]+)['\"]?\s*:", argument)  # As in --a="{token: b}".
        if before.startswith("-") and "=" not in before and _is_secret(before):
            shown.append(_HIDDEN)
        elif (text and _is_secret(key)) or any(map(_is_secret, inner_keys)):
            shown.append(f"{key}={_HIDDEN}" if equals and "{" not in key else _HIDDEN)
        else:
            shown.append(without_secrets(argument))
    return shown


def _is_secret(key: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]", "_", str(key)).lower()
    return bool(_SECRET_KEY.search(words)) and not _VOCABULARY_KEY.search(words)
