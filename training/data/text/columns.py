"""Finding the text's and the label's column among those that a source has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....callbacks.core.errors import BadInputError, did_you_mean

MAX_SHOWN = 12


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
