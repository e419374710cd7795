"""Which columns hold the text and the label, and what counts as each, wherever they come from."""

from __future__ import annotations

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....callbacks.core.errors import BadInputError, did_you_mean
from ...fields.encodings import Decoder

MAX_SHOWN = 12
_BYTES = Decoder(advice="decode it first")

# Where a sample is, as a message names it, and then its text and perhaps its label.
Record = tuple[str, Sequence[Any]]

_WHOLE = re.compile(r"-?[0-9]{1,100}")
# As spreadsheets and numpy.savetxt write 1: 1.0, 1,00 or 1.0e+00. But 1,000 may be a thousand.
_DECIMAL = re.compile(r"-?[0-9]{1,15}(\.0+|,00?|(\.[0-9]+)?[eE][+-][0-9]{2})")


class Columns(NamedTuple):
    text: str = "text"
    label: str = "label"


def plain(name: str) -> str:
    """Return a column's name as it is compared. Joined files have byte-order marks inside."""
    return name.replace("\ufeff", "").strip().casefold()


def positions(found: Sequence[str], wanted: Sequence[str], where: str) -> list[int]:
    """Return the position of the text's column and, if it is wanted too, of the label's."""
    names = [plain(name) for name in found]
    for column in wanted:
        if plain(column) not in names:
            raise BadInputError(f"{where} lacks {lacking(found, wanted)}")
        if names.count(plain(column)) > 1:
            raise BadInputError(f"{where}: the column {column!r} is there twice. Rename one.")
    result = [names.index(plain(column)) for column in wanted]
    if len(set(result)) < len(result):
        raise BadInputError(f"data.text_column and data.label_column both name {wanted[0]!r}.")
    return result


def lacking(found: Sequence[str], wanted: Sequence[str]) -> str:
    """Return the end of a message: the columns that are missing, those found, and the fix."""
    names = [plain(name) for name in found]
    missing = {
        key: column
        for key, column in zip(("data.text_column", "data.label_column"), wanted, strict=False)
        if plain(column) not in names
    }
    near = did_you_mean(plain(next(iter(missing.values()))), names)
    return (
        f"a column {' or '.join(map(repr, missing.values()))}. Found: {_listed(found)}. "
        f"Name yours with {' and '.join(missing)}.{near}"
    )


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name.strip()[:40]) for name in names[:MAX_SHOWN])
    return shown + ", ..." if len(names) > MAX_SHOWN else shown or "none"


class Labelled(NamedTuple):
    """Texts with each one's class name. `class_names` is set only if the source declares them."""

    texts: list[str]
    labels: list[str]
    class_names: list[str] | None = None


def class_order(labels: Iterable[str]) -> list[str]:
    """Return the distinct names, sorted: by value if all are whole numbers, so "2" before "10"."""
    names = sorted(set(labels))
    return sorted(names, key=int) if all(map(_WHOLE.fullmatch, names)) else names


def collect(rows: Iterable[Record], source: object) -> Labelled:
    texts, labels = [], []
    first_seen: dict[str, tuple[str, str]] = {}
    for where, (text, value) in rows:
        texts.append(as_text(text, where))
        label = as_label(value, where)
        spelling, there = first_seen.setdefault(label.casefold(), (label, where))
        if label != spelling:
            raise BadInputError(
                f"{where}: the label {label!r} differs only in letter case from {spelling!r} "
                f"({there}). Spell them alike, or give the classes different names."
            )
        labels.append(label)
    if not texts:
        raise BadInputError(f"{source} holds no texts.")
    return Labelled(texts, labels)


def as_text(value: Any, where: str) -> str:
    text = unicodedata.normalize("NFC", _written(value, where, "text"))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def as_label(value: Any, where: str) -> str:
    value = int(value) if isinstance(value, bool | np.bool_) else value
    label = unicodedata.normalize("NFKC", _written(value, where, "label"))
    if _DECIMAL.fullmatch(label) and (number := float(label.replace(",", "."))).is_integer():
        return str(int(number))
    return label


def _written(value: Any, where: str, what: str) -> str:
    if isinstance(value, bytes):
        value = _BYTES.decode(value, where)
    elif _is_missing(value):
        value = ""
    elif not isinstance(value, str | int | float | np.number):
        raise BadInputError(
            f"{where}: the {what} must be one string or number, not {reprlib.repr(value)}."
        )
    text = str(value).strip()
    if not text:
        raise BadInputError(f"{where}: there is no {what}. Fill it in, or remove the sample.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadInputError(
            f"{where}: the {what} holds {text[error.start]!a}, a lone surrogate, as is left when "
            "an emoji is cut in half. Remove it."
        ) from None
    return text


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return not np.isfinite(value)
    return value is None or type(value).__name__ == "NAType"  # pandas.NA, without importing pandas.
