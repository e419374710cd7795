"""Finding a table's header, and with it the separator."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ....callbacks.core.errors import BadInputError
from .columns import lacking, plain

SEPARATORS = ",\t;|"
MAX_LINES_ABOVE = 100
MAX_HEADER_LINES = 10  # Names may hold quoted line breaks.

_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)


class Header(NamedTuple):
    line: int  # The first and the last of its lines, counted from 1.
    last_line: int
    separator: str
    names: list[str]

    @property
    def width(self) -> int:
        """The number of columns, up to the last that has a name."""
        return max((i + 1 for i, name in enumerate(self.names) if name.strip()), default=0)


def find_header(lines: list[str], wanted: Sequence[str], path: Path) -> Header:
    """Return the first row that has the wanted columns. What is above it is a title."""
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    rows = [
        [_read_at(lines, start, each) for each in (hint[1] if hint else SEPARATORS)]
        for start in range(bool(hint), min(len(lines), MAX_LINES_ABOVE + 1))
        if lines[start].strip(SEPARATORS + ' "\n')
    ]
    if not rows:
        raise BadInputError(f"{path} holds no texts.")
    for readings, below in zip(rows, [*rows[1:], []], strict=True):
        fitting = [each for each in readings if _matches(each, wanted) == len(wanted)]
        if not fitting:
            continue
        header, where = fitting[0], f"{path}, line {fitting[0].line}"
        for other in fitting:
            if other.names != header.names:
                raise BadInputError(
                    f"{where}: the header fits both {header.separator!r} and {other.separator!r} "
                    "as the separator. Take the wrong one out of the columns' names."
                )
        # One name alone, as in "call, text, or write", is no rival to a row of several.
        for other in below if len(wanted) > 1 or header.width == 1 else []:
            if _matches(other, wanted) == len(wanted) and other.width != header.width:
                raise BadInputError(
                    f"{where}: either this or line {other.line} could be the header. "
                    "Remove the one that is not."
                )
        return header
    raise _no_header(rows, wanted, path)


def starts_with_header(text: str, column: str) -> bool:
    """Tell a table from prose, which has a space after a comma: "call, text, or write"."""
    first = text.lstrip().partition("\n")[0].rstrip()
    return plain(column) in (name.strip('"').casefold() for name in re.split(r"[,\t;|]", first))


def _read_at(lines: list[str], start: int, separator: str) -> Header:
    window = lines[start : start + MAX_HEADER_LINES]
    reader = csv.reader(window, delimiter=separator, skipinitialspace=True)
    names = next(reader)
    return Header(start + 1, start + reader.line_num, separator, names)


def _matches(header: Header, wanted: Sequence[str]) -> int:
    names = {plain(name) for name in header.names}
    return sum(plain(column) in names for column in wanted)


def _no_header(rows: list[list[Header]], wanted: Sequence[str], path: Path) -> BadInputError:
    # The likeliest is the first row with one of the names, or else the first with several fields.
    readings = [max(row, key=lambda each: (_matches(each, wanted), each.width)) for row in rows]
    likeliest = max(readings, key=lambda each: (_matches(each, wanted), each.width > 1))
    problem = lacking(likeliest.names[: likeliest.width], wanted)
    return BadInputError(f"{path}, line {likeliest.line}: no header row has {problem}")
