"""From a file to its text, with every line break as a line feed."""

from __future__ import annotations

from pathlib import Path

from ....callbacks.core.errors import BadInputError
from ...config.encodings import decode_text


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
