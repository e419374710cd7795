"""Keeping passwords and keys out of all that a run records or sends to a dashboard."""

from __future__ import annotations

import os
import re
from typing import Any, Iterator, Match

from .plain_data import plain_data
from .secret_names import is_ordinary_text, is_secret, may_be_secret

HIDDEN = "(hidden)"

# Each matches what precedes a secret in a text, and then the secret. `Path` leaves a URL one slash.
_IN_URLS = (
    # A bucket's user is a key, and its password may hold a slash.
    re.compile(r"(\b(?:s3a?|gs|gcs|r2|oss)://?)([^/\s:@]{1,256}(?::\S{1,256})?)(?=@)"),
    # These take a token in the user's place.
    re.compile(r"((?:http|redis)s?://?)([^/\s?#]{1,2048})(?=@)"),
    re.compile(r"(://?[^/\s:]{0,256}:)(?!\d+/)(\S{1,256})(?=@)"),
    re.compile(r"([?&][\w-]{0,64}(?:sig|signature|token|key|credential|secret)=)([^&\s]+)", re.I),
)
_FORMS = (
    *_IN_URLS,
    re.compile(r"(\bwandb login (?:--\S+ )*)(\w{20,})"),
    re.compile(r"(hooks\.slack\.com/|discord(?:app)?\.com/api/webhooks/)([\w/-]+)"),
    re.compile(
        r"(\bBearer |\bbearer (?=\S*\d)"
        r"|[Aa]uthorization\W+(?:[Bb]asic|[Bb]earer|[Tt]oken) )([\w.~+/=-]+)"
    ),
    re.compile(r"((?:^|\s)(?:-u|--user)[ =]['\"]?[^\s:]+:)([^\s'\"]+)"),
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)([^-]+)"),
    # JSON Web Tokens, and those of Hugging Face, GitHub, GitLab, OpenAI, Slack, AWS and Google.
    re.compile(
        r"(^|[^\w-])(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
        r"|sk-[\w-]{32,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}"
        r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    ),
)
# The name in `name=value`, `"name": value` and `--name value`, with what leads up to the value.
_NAME = re.compile(
    r"(?<![\w./-])(?:(--?[a-zA-Z][\w.-]+)(?:[ \t]|\\\n)+(?![-=:])"
    r"|([\w.-]+)['\"]?[ \t]*(?:=|:(?!//))[ \t]*)"
)
_VALUE = re.compile(r"""b?"[^"]*"|b?'[^']*'|\[[^\]]*]|\{[^}]*}|\([^)]*\)|[^\s;]+""")
_FLAG = re.compile(r"--?[\w.-]+")
# A known secret is hidden where a whole text equals it. Inside a text, a short one is just a word.
_SHORTEST_KNOWN, _SHORTEST_KNOWN_INSIDE_TEXT = 4, 8


def recordable(value: Any) -> Any:
    """Return any value, such as a script's hyperparameters, as plain data with no secrets."""
    return without_secrets(plain_data(value))


def without_secrets(data: Any, also_those_in: Any = None) -> Any:
    """Return plain data in which each secret has been replaced by `HIDDEN`.

    A secret is found by its name, by its form inside a text, or because it equals another secret:
    one that is elsewhere in the data, in the environment, or in `also_those_in`.
    """
    finder = _Finder()
    finder.hide(plain_data(also_those_in))
    for name, value in os.environ.items():
        is_a_path = value.startswith("/") and (name.endswith("PWD") or os.path.exists(value))
        if is_secret(name, value) and not is_a_path and not name.endswith(("_USER", "_ID")):
            finder.found.add(value)
    shown = finder.hide(data)
    known = (text for text in finder.found if len(text) >= _SHORTEST_KNOWN and text != HIDDEN)
    return _without(shown, sorted(known, key=len, reverse=True))


def without_credentials(url: str) -> str:
    """Return a URL with only its credentials hidden, so that it still names one place."""
    for form in _IN_URLS:
        url = form.sub(rf"\1{HIDDEN}", url)
    return url


class _Finder:
    """Hides secrets by their names and their forms.

    Attributes:
        found: The secrets that it has hidden so far.
    """

    def __init__(self) -> None:
        self.found: set[str] = set()

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._in_text(value)
        if isinstance(value, dict):
            # `{"name": "HF_TOKEN", "value": ...}` is how job files list their variables.
            names = {"value": value["name"]} if isinstance(value.get("name"), str) else {}
            return {self.hide(k): self._named(names.get(k, k), item) for k, item in value.items()}
        if not isinstance(value, (list, tuple)):
            return value
        befores = ["", *value]
        return [
            self._named(_name_of(e, before, len(value)), e) for before, e in zip(befores, value)
        ]

    def _named(self, name: Any, value: Any) -> Any:
        if not (name and is_secret(name, value)):
            return self.hide(value)
        self.found.update(_secrets_inside(value))
        self.hide(value)  # A hidden URL's password may be quoted alone elsewhere.
        return HIDDEN

    def _in_text(self, text: str) -> str:
        for form in _FORMS:
            text = form.sub(self._by_form, text)
        pieces, done = [], 0
        for name in _NAME.finditer(text):
            is_wanted = name.start() >= done and may_be_secret(name[1] or name[2])
            value = _VALUE.match(text, name.end()) if is_wanted else None
            if value and is_secret(name[1] or name[2], secret := value[0].strip("'\",)}")):
                self.found.add(secret)
                pieces += [text[done : value.start()], HIDDEN]
                done = value.end()
        return "".join(pieces) + text[done:]

    def _by_form(self, match: Match[str]) -> str:
        if match[2] != HIDDEN:
            self.found.add(match[2].rpartition(":")[2])
        return match[1] + HIDDEN


def _name_of(item: Any, before: Any, length: int) -> str:
    """Return the name that an item of a list gets from the item before it, if any.

    The word after a flag is that flag's value, and the second of a pair may be a header's.
    """
    if not isinstance(before, str) or (isinstance(item, str) and _FLAG.fullmatch(item)):
        return ""
    if before in ("-u", "--user") and ":" in str(item):
        return "credentials"
    is_a_header = length == 2 and _FLAG.fullmatch(f"-{before}") and not is_ordinary_text(item)
    return before if is_a_header or _FLAG.fullmatch(before) else ""


def _secrets_inside(value: Any) -> Iterator[str]:
    """Yield the texts of a hidden value, except a section's harmless ones, such as a region."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (text for item in value for text in _secrets_inside(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, dict) or may_be_secret(key):
                yield from _secrets_inside(item)


def _without(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, secrets) for item in value]
    for secret in secrets if isinstance(value, str) else ():
        if value == secret or len(secret) >= _SHORTEST_KNOWN_INSIDE_TEXT:
            value = value.replace(secret, HIDDEN)
    return value
