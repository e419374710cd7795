"""Telling from its name whether a value is a secret: `db_pass` is one, and `sort_key` is not."""

from __future__ import annotations

import re
from typing import Any

_ALWAYS = re.compile(
    r"\w*pass(word|wd|phrase)s?|pwd|\w*secrets?|creds|credentials?|o?auth|authorization|bearer"
    r"|(api|access|auth)(key|token)s?|cookies?|webhooks?"
)
# Beside one of these words, a key or a token is a credential, whatever its value looks like.
_OF_CREDENTIALS = re.compile(
    r"api|access|account|admin|app|client|consumer|deploy|encryption|licen[cs]e|master|private"
    r"|refresh|sas|service|session|shared|signing|ssh|subscription"
    r"|anthropic|aws|azure|comet|gcp|gh|github|gitlab|google|hf|hub|huggingface|kaggle|mlflow"
    r"|neptune|openai|s3|slack|wandb"
)
# Beside one of these, it is a key of a table, a piece of a vocabulary or a pass through a model.
_OF_DATA = re.compile(
    r"(sort|group|primary|foreign|cache|index|id|rng|prng|random|seed|metric|monitor|loss|public"
    r"|input|output|target|label|feature|image|audio|video|text|data|x|y"
    r"|pad|padding|unk|unknown|oov|bos|eos|sos|cls|class|sep|mask|blank|start|end|stop|special"
    r"|per|max|min|num|n|total|new"
    r"|forward|backward|first|second|single|two|multi|low|high|band)s?"
)
# A name that ends so says something about a secret, as `token_file` does, and does not hold one.
_ABOUT = re.compile(
    r"(file|path|dir|env|var|name|type|method|mode|provider|column|col|field|length|len|size|dim"
    r"|count|sock|pid)s?"
)
_NOT_A_CREDENTIAL = re.compile(r"true|false|none|null|yes|no|on|off|\W*", re.I)
_NUMBER = re.compile(r"-?[\d_]{0,12}\.?\d{0,12}(e-?\d+|[kmbt])?", re.I)
_ORDINARY_WORDS = re.compile(r"[a-z]{1,14}([ _./-][a-z]{1,14}){0,3}_?\d{0,2}|[<\[]\S{1,30}[>\]]")


def is_secret(name: Any, value: Any) -> bool:
    """Return whether a value of plain data must be hidden because of its name."""
    words = _words_of(name)
    if value is None or isinstance(value, bool) or not words or _ABOUT.fullmatch(words[-1]):
        return False
    if isinstance(value, str) and _NOT_A_CREDENTIAL.fullmatch(value):
        return False
    if "storage_options" in "_".join(words) or any(map(_ALWAYS.fullmatch, words)):
        return not _is_a_setting(value) and value not in ([], {})
    if isinstance(value, (list, dict)):
        # The entries of a section such as `tokens` are judged by their own names.
        items = value if isinstance(value, list) else value.values()
        is_judged = isinstance(value, list) or any(map(_OF_CREDENTIALS.fullmatch, words))
        return is_judged and any(is_secret(name, item) for item in items)
    return any(_is_credential(words, at, str(value)) for at in range(len(words)))


def may_be_secret(name: Any) -> bool:
    """Return whether a name is a secret's for a value that looks like one."""
    return is_secret(name, "A1b2C3d4")


def _is_credential(words: list[str], at: int, value: str) -> bool:
    """Judge a word that has several meanings by its neighbours, and then by the value."""
    word, is_last = words[at], at == len(words) - 1
    neighbours = words[max(at - 1, 0) : at] + words[at + 1 : at + 2]
    if word in ("pass", "pw"):
        return is_last and not _is_a_setting(value) and not any(map(_OF_DATA.fullmatch, neighbours))
    if word not in ("key", "keys", "token", "tokens") or _NUMBER.fullmatch(value):
        return False
    if any(map(_OF_CREDENTIALS.fullmatch, neighbours)):
        return True
    if any(map(_OF_DATA.fullmatch, neighbours)):
        return False
    if word == "token" and is_last:
        return value[0] not in "<["
    return not _ORDINARY_WORDS.fullmatch(value)


def _is_a_setting(value: Any) -> bool:
    """Return whether it is a fraction, or a number that is too short to be a password."""
    return re.fullmatch(r"\d{1,3}|\d+\.\d+", str(value)) is not None


def _words_of(name: Any) -> list[str]:
    """Split `hub.apiKey2` into `hub`, `api` and `key`."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", str(name)).lower()
    return [
        re.sub(r"(?<=[a-z]{2})\d+$", "", word) for word in re.findall(r"[a-z][a-z0-9]*", spaced)
    ]
