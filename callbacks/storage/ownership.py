"""Telling the files that fitrig has written from a user's own files of the same names."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ..core.errors import BadInputError
from .checksums import stored_checksum

# Each export's folder has this file.
EXPORT_MANIFEST = "fitrig.json"
# The title of every report ends so, within the file's first bytes.
_REPORT_MARK = "\N{MIDDLE DOT} fitrig</title>".encode()
REPORT_MARK_BYTES = 2**14
CHECKPOINT = re.compile(r"step_\d{8}.*\.(h5|orbax)")


def is_a_report(first_bytes: bytes) -> bool:
    return not first_bytes or _REPORT_MARK in first_bytes


def is_a_checkpoint(path: Path) -> bool:
    """Return whether a file, or an Orbax folder, has the checksum that fitrig adds."""
    try:
        return stored_checksum(path) is not None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False


def holds_a_checkpoint(folder: Path) -> bool:
    names = os.listdir(folder) if folder.is_dir() else ()
    return any(CHECKPOINT.fullmatch(name) and is_a_checkpoint(folder / name) for name in names)


def check_may_replace(product: Path) -> None:
    """Raise if a report's file, or an export's folder, is there and is not fitrig's."""
    if product.is_dir():
        is_ours = (product / EXPORT_MANIFEST).exists() or not any(product.iterdir())
    elif product.exists():
        with product.open("rb") as file:
            is_ours = is_a_report(file.read(REPORT_MARK_BYTES))
    else:
        is_ours = True
    if not is_ours:
        raise not_ours(str(product))


def not_ours(name: str) -> BadInputError:
    return BadInputError(
        f"{name} was not written by fitrig, and would be overwritten. Move it, or choose another "
        "place."
    )
