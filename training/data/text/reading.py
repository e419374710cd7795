"""Texts and their labels, from the forms in which users bring them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....callbacks.harness_api import BadInputError
from ...fields.encodings import decode_text
from ..class_folders import files_by_class, set_roots
from . import json_lines
from .hub import read_dataset
from .samples import Columns, Labelled, Record, as_text, class_order, collect
from .tables import starts_with_header, table_rows

__all__ = [
    "Columns",
    "Labelled",
    "class_order",
    "from_lists",
    "read_dataset",
    "read_labelled",
    "read_texts",
]

_UNLABELLED = "unsup"  # As in aclImdb.


def read_labelled(path: str, columns: Columns) -> dict[str, Labelled]:
    """Read a table, JSON Lines, or a folder with a folder of .txt files for each class.

    The result has "train", and "validation" and "test" only if a folder has them.
    """
    file = Path(path)
    if file.is_dir():
        return read_folder(file)
    return {"train": collect(_rows(read_file(file), columns, file), file)}


def read_texts(path: str, text_column: str = "text") -> list[str]:
    """Read texts that need no labels: a table, JSON Lines, or a .txt file with one on each line."""
    file = Path(path)
    text = read_file(file)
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


def read_file(path: Path, save_as: str = "CSV") -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from None
    advice = f"Save it as {save_as}, in UTF-8."
    try:
        text = decode_text(raw, path).replace("\r\n", "\n").replace("\r", "\n")
    except BadInputError:
        raise BadInputError(f"{path} is not plain text. {advice}") from None
    if "\0" in text:  # Windows-1252 decodes nearly any bytes, a workbook's among them.
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInputError(f"{path} is not plain text: line {line} holds a NUL byte. {advice}")
    return text


def read_folder(path: Path) -> dict[str, Labelled]:
    sets = {}
    for name, root in set_roots(path).items():
        classes = files_by_class(root, (".txt",))
        classes.pop(_UNLABELLED, None)
        if classes:  # A contest's test texts have no labels, and so no folders.
            rows = (
                (str(root / file), [read_file(root / file, "text"), label])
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
