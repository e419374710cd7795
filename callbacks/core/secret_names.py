"""Telling from its name whether a value is a secret: `db_pass` is one, and `sort_key` is not."""

from __future__ import annotations

import re
from typing import Any

# Beside one of these words, a key or a token is a credential, whatever its value looks like.
_OF_CREDENTIALS = re.compile(
    r"api|access|account|admin|app|auth|client|consumer|deploy|encryption|licen[cs]e|master|private"
    r"|refresh|sas|secret|service|session|shared|signing|ssh|subscription"
    r"|anthropic|aws|azure|comet|gcp|gh|github|gitlab|google|hf|hub|huggingface|kaggle|mlflow"
    r"|neptune|openai|s3|slack|wandb"
)
_OF_LOGINS = re.compile(
    r"db|database|\w*sql|pg|postgres|redis|mongo|smtp|e?mail|s?ftp|proxy|user|root"
)
_ALWAYS = re.compile(
    r"\w*pass(word|wd|phrase)s?|pwd|\w*secrets?|creds|credentials?|o?auth|authorization|bearer"
    rf"|cookies?|webhooks?|({_OF_CREDENTIALS.pattern})(key|token)s?|({_OF_LOGINS.pattern})pass"
)
# Beside one of these, it is a key of a table, a piece of a vocabulary or a pass through a model.
_OF_DATA = re.compile(
    r"(sort|group|primary|foreign|cache|index|id|rng|prng|random|seed|metric|monitor|loss|public"
    r"|input|output|target|label|feature|image|audio|video|text|data|x|y"
    r"|pad|padding|unk|unknown|oov|bos|eos|sos|cls|class|sep|mask|blank|start|end|stop|special"
    r"|eot|lang|placeholder|instance|trigger"
    r"|per|max|min|num|n|total|new"
    r"|forward|backward|first|second|single|two|multi|low|high|band)s?"
)
# A name that ends so says something about a secret, as `token_file` does, and does not hold one.
_ABOUT = re.compile(
    r"(file|path|dir|env|var|name|type|method|mode|provider|column|col|field|length|len|size|dim"
    r"|count|pattern|sock|pid)s?"
)
_OWN_KEYS = re.compile("storage_options|notify_url")
_AMBIGUOUS = {"key", "keys", "token", "tokens", "pass", "pw", "pat"}
_NOT_A_CREDENTIAL = re.compile(r"true|false|none|null|yes|no|on|off|\W*", re.I)
_NUMBER = re.compile(r"-?[\d_]{1,12}(\.\d*)?(e-?\d+|[kmbt])?", re.I)
# Such as `question`, `model.head.0.weight`, `CIFAR10` and `<cat>`.
_ORDINARY_WORDS = re.compile(
    r"[a-z]{1,14}\d{0,4}([ _./-]([a-z]{1,14}\d{0,4}|\d{1,4})){0,5}"
    r"|[A-Z]([a-z]{1,13}|[A-Z]{0,7})\d{0,4}|[<\[]\S{1,30}[>\]]"
)


def is_secret(name: Any, value: Any) -> bool:
    """Return whether a value of plain data must be hidden because of its name."""
    words = _words_of(name)
    if (
        value is None
        or isinstance(value, (bool, float))
        or not words
        or _ABOUT.fullmatch(words[-1])
    ):
        return False
    if isinstance(value, str) and _NOT_A_CREDENTIAL.fullmatch(value):
        return False
    if _OWN_KEYS.search("_".join(words)) or any(map(_ALWAYS.fullmatch, words)):
        return not _is_a_setting(value) and value not in ([], {})
    if not _AMBIGUOUS.intersection(words):
        return False
    if isinstance(value, list):
        return any(is_secret(name, item) for item in value)
    if isinstance(value, dict):
        return any(is_secret(f"{key} {name}", item) for key, item in value.items())
    return any(_is_credential(words, at, str(value)) for at in range(len(words)))


def may_be_secret(name: Any) -> bool:
    """Return whether a name is a secret's for a value that looks like one."""
    return is_secret(name, "A1b2C3d4")


def is_ordinary_text(value: Any) -> bool:
    return isinstance(value, str) and _ORDINARY_WORDS.fullmatch(value) is not None


def _is_credential(words: list[str], at: int, value: str) -> bool:
    """Judge a word that has several meanings by its neighbours, and then by the value."""
    word, is_last = words[at], at == len(words) - 1
    neighbours = words[max(at - 1, 0) : at] + words[at + 1 : at + 2]
    if word in ("pass", "pw"):
        if not is_last or _is_a_setting(value) or any(map(_OF_DATA.fullmatch, neighbours)):
            return False
        is_a_word = value.isalpha() and is_ordinary_text(value)  # As in `render_pass: depth`.
        is_a_login = any(
            _OF_LOGINS.fullmatch(e) or _OF_CREDENTIALS.fullmatch(e) for e in neighbours
        )
        return is_a_login or not neighbours or not is_a_word
    if word not in _AMBIGUOUS or _NUMBER.fullmatch(value):
        return False
    if any(map(_OF_CREDENTIALS.fullmatch, neighbours)):
        return True
    if any(map(_OF_DATA.fullmatch, neighbours)):
        return False
    if word == "token" and is_last:
        return value[0] not in "<["
    return not is_ordinary_text(value)


def _is_a_setting(value: Any) -> bool:
    """Return whether a value is a fraction, or a number too short to be a password."""
    return re.fullmatch(r"\d{1,3}|\d+\.\d+|[\d.]+e-\d+", str(value)) is not None


def _words_of(name: Any) -> list[str]:
    """Split `hub.apiKey2` into `hub`, `api` and `key`."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", str(name)).lower()
    return [
        re.sub(r"(?<=[a-z]{2})\d+$", "", word) for word in re.findall(r"[a-z][a-z0-9]*", spaced)
    ]
