"""Plain columns of text, in which nothing that a run holds can act on the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from rich.cells import cell_len


def printable(text: str) -> str:
    """Return text with each control character, such as an escape, spelt out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    """Print a line for each row, never wrapped or cut, so that `grep` finds all of it."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip_longest(*cells, fillvalue="")]
    for row in cells:
        padded = (
            text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=False)
        )
        print("  ".join(padded).rstrip())
