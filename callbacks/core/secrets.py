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
# What precedes a secret in a URL, and the secret. A bucket's user is a key, and its password may
# hold a slash.
_IN_URLS = (
    re.compile(r"(\b(?:s3a?|gs|gcs|r2|oss)://)([^/\s:@]+(?::\S+)?)(?=@)"),
    re.compile(r"(://[^/\s:@]*:)([^/\s]+)(?=@)"),
    re.compile(r"([?&][\w-]*(?:sig|signature|token|key|credential|secret)=)([^&\s]+)", re.I),
)
_OPTIONS = "storage_options"


def without_secrets(value: Any) -> Any:
    """Return plain data with URLs' passwords, and values of keys such as `api_key`, hidden."""
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, str):
        for pattern in _IN_URLS if "://" in value else ():
            value = pattern.sub(rf"\1{_HIDDEN}", value)
        return value
    if not isinstance(value, dict):
        return value
    return {key: _HIDDEN if _is_secret(key) else without_secrets(v) for key, v in value.items()}


def secrets_in(url: str, options: Any) -> list[str]:
    """Return the credentials in a bucket's URL and options, which an error might quote."""
    found = [e for pattern in _IN_URLS for _, s in pattern.findall(url) for e in s.split(":")]
    for key, value in options.items() if isinstance(options, dict) else ():
        if isinstance(value, str) and re.search("key|secret|token|pass|connection", str(key)):
            found.append(value)
        found += secrets_in(value if isinstance(value, str) else "", value)
    return [each for each in found if len(each) > 3]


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
    return _OPTIONS in words or (
        bool(_SECRET_KEY.search(words)) and not _VOCABULARY_KEY.search(words)
    )
