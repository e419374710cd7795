"""The rows of a CSV or TSV file."""

from __future__ import annotations

import contextlib
import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ....callbacks.core.errors import BadInputError
from .columns import plain, positions
from .headers import SEPARATORS, Header, find_header
from .samples import Row

_NO_SEPARATOR = "\uffff"  # Unicode keeps it out of texts.


class _Record(NamedTuple):
    line: int
    last_line: int
    fields: list[str]


def table_rows(text: str, wanted: Sequence[str], path: Path) -> Iterator[Row]:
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
    """Blank rows are not, and nor is the header again, where two files were joined."""
    if len(header.names) == 1:
        return bool("".join(fields).strip().strip(SEPARATORS))
    return bool("".join(fields).strip()) and not (
        len(fields) == len(header.names)
        and all(plain(a) == plain(b) for a, b in zip(fields, header.names, strict=True))
    )
