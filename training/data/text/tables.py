"""CSV and TSV files: finding the header and the separator, and reading the rows."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ....callbacks.core.errors import BadInputError
from .samples import Record, lacking, plain, positions

SEPARATORS = ",\t;|"
MAX_LINES_ABOVE = 100
MAX_HEADER_LINES = 10  # Names may hold quoted line breaks.

_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)

_NO_SEPARATOR = "\uffff"  # Unicode keeps it out of texts.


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
    """Return whether a text begins with a table's header.

    Tell a table from prose, which has a space after a comma: "call, text, or write".
    """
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


class _Record(NamedTuple):
    line: int
    last_line: int
    fields: list[str]


def table_rows(text: str, wanted: Sequence[str], path: Path) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()  # splitlines() also breaks at U+2028 and the like.
    with _fields_of_any_length():
        header = find_header(lines, wanted, path)
        at = positions(header.names, wanted, f"{path}, line {header.line}")
        records = _records(lines, header, path)
    records = [each for each in records if _is_sample(each.fields, header)]
    width = header.width
    usual = max(len(header.names), min((len(each.fields) for each in records), default=0))
    for line, _, fields in records:
        # A last column that may be empty would hide the field that a stray separator adds.
        if "".join(fields[width:]).strip() or (len(fields) > usual and width - 1 not in at):
            raise BadInputError(
                f"{path}, line {line}: the row has {len(fields)} fields, and the header names "
                f"{width}. Put a text that holds {header.separator!r} in double quotes."
            )
        yield f"{path}, line {line}", [fields[i] if i < len(fields) else None for i in at]


@contextlib.contextmanager
def _fields_of_any_length() -> Iterator[None]:
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _records(lines: list[str], header: Header, path: Path) -> list[_Record]:
    one_column = len(header.names) == 1
    if header.separator != "\t" and not (one_column and path.suffix.lower() != ".csv"):
        return _quoted_records(lines, header, path)
    # Spreadsheets quote a TSV's fields. In GLUE's files, a quote is a character like any other.
    with contextlib.suppress(BadInputError):
        records = _quoted_records(lines, header, path)
        if not any(_swallows_rows(each, lines, header) for each in records):
            return records
    below = enumerate(lines[header.last_line :], header.last_line + 1)
    return [_Record(n, n, [line] if one_column else line.split("\t")) for n, line in below]


def _quoted_records(lines: list[str], header: Header, path: Path) -> list[_Record]:
    separator = header.separator if len(header.names) > 1 else _NO_SEPARATOR
    below = lines[header.last_line :]
    reader = csv.reader(below, delimiter=separator, skipinitialspace=True, strict=True)
    records, line = [], header.last_line + 1
    try:
        for fields in reader:
            records.append(_Record(line, header.last_line + reader.line_num, fields))
            line = records[-1].last_line + 1
    except csv.Error:
        raise BadInputError(
            f"{path}, line {line}: a quote opens a field and does not close at its end. "
            'Put the whole text in double quotes, and write each quote inside it twice ("").'
        ) from None
    return records


def _swallows_rows(record: _Record, lines: list[str], header: Header) -> bool:
    """Tell whether two stray quotes have joined lines that are each a whole row."""
    if not any("\n" in field and "\t" in field for field in record.fields):
        return False
    joined = [line for line in lines[record.line - 1 : record.last_line] if line.strip()]
    return all(line.count("\t") >= header.width - 1 for line in joined)


def _is_sample(fields: list[str], header: Header) -> bool:
    """Return whether a row is a sample.

    Blank rows are not, and nor is the header again, where two files were joined.
    """
    if len(header.names) == 1:
        return bool("".join(fields).strip().strip(SEPARATORS))
    return bool("".join(fields).strip()) and not (
        len(fields) == len(header.names)
        and all(plain(a) == plain(b) for a, b in zip(fields, header.names, strict=True))
    )
