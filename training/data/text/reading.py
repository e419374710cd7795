"""Texts and their labels, from the forms in which users bring them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....callbacks.core.errors import BadInputError
from ...fields.encodings import SAVE_AS, Decoder
from ..class_folders import Listing, set_roots
from . import json_lines
from .hub import read_dataset
from .samples import Columns, Labelled, Record, as_text, class_order, collect
from .tables import starts_with_header, table_rows

__all__ = [
    "TEXT_FILES",
    "Columns",
    "Labelled",
    "class_order",
    "from_lists",
    "read_dataset",
    "read_labelled",
    "read_texts",
]

TEXT_FILES = Listing((".txt",))
_UNLABELLED = "unsup"  # As in aclImdb.


def read_labelled(
    path: str, columns: Columns, encoding: str | None = None, listing: Listing = TEXT_FILES
) -> dict[str, Labelled]:
    """Read a table, JSON Lines, or a folder with a folder of .txt files for each class.

    The result has "train", and "validation" and "test" only if a folder has them.
    """
    file, decoder = Path(path), Decoder(encoding, "set data.encoding")
    if file.is_dir():
        return _read_folder(file, decoder, listing)
    return {"train": collect(_rows(read_file(file, decoder), columns, file), file)}


def read_texts(path: str, text_column: str = "text", decoder: Decoder | None = None) -> list[str]:
    """Read texts that need no labels: a table, JSON Lines, or a .txt file with one on each line."""
    file = Path(path)
    text = read_file(file, decoder or Decoder())
    if file.suffix.lower() == ".txt" and not starts_with_header(text, text_column):
        texts = [line.strip() for line in text.split("\n") if line.strip()]
    else:
        texts = [as_text(value, where) for where, (value,) in _rows(text, [text_column], file)]
    if not texts:
        raise BadInputError(f"{file} holds no texts.")
    return texts


def from_lists(texts: Sequence[Any], labels: Sequence[Any]) -> Labelled:
    """Take lists, arrays or pandas columns. A message's index is the position, counted from 0."""
    for name, values in (("texts", texts), ("labels", labels)):
        if isinstance(values, str | bytes | dict | set) or not hasattr(values, "__len__"):
            raise BadInputError(f"The {name} must be a list, not a {type(values).__name__}.")
    if len(texts) != len(labels):
        raise BadInputError(f"There are {len(texts)} texts but {len(labels)} labels.")
    pairs = enumerate(zip(texts, labels, strict=True))
    return collect(((f"index {i}", pair) for i, pair in pairs), "The list")


def _rows(text: str, wanted: Sequence[str], path: Path) -> Iterator[Record]:
    is_json = path.suffix.lower() in json_lines.ENDINGS
    return (json_lines.json_rows if is_json else table_rows)(text, wanted, path)


def read_file(path: Path, decoder: Decoder) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from None
    text = decoder.decode(raw, path).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInputError(f"{path} is not plain text: line {line} holds a NUL byte. {SAVE_AS}")
    return text


def _read_folder(path: Path, decoder: Decoder, listing: Listing) -> dict[str, Labelled]:
    sets = {}
    for name, root in set_roots(path).items():
        classes = listing.by_class(root)
        classes.pop(_UNLABELLED, None)
        if classes:  # A contest's test texts have no labels, and so no folders.
            rows = (
                (str(root / file), [read_file(root / file, decoder), label])
                for label, files in classes.items()
                for file in files
            )
            sets[name] = collect(rows, root)
        elif name == "train":
            raise BadInputError(
                f"{root} needs a folder of .txt files for each class, and has none. "
                "For a CSV, TSV or JSON Lines file, name the file itself."
            )
    return sets
