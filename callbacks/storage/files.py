"""Writing files so that a crash leaves the old one or the new one, and never a part."""

from __future__ import annotations

import contextlib
import os
import sys
import uuid
from pathlib import Path
from typing import Iterator

_PARTIAL_PREFIX = ".partial-"
_PIECE_BYTES = 8 * 2**20


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`; once it is written, fsync it and rename it."""
    # The name keeps its ending, from which Keras picks the file format.
    partial = path.with_name(f"{_PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        _fsync(partial, os.O_RDWR)
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.errno:
            error.filename = str(path)  # A failed write names no file, or the temporary one.
        raise
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        _fsync(path.parent, os.O_RDONLY)


def remove_partials(*folders: Path) -> None:
    """Remove the temporary files that a killed process has left."""
    for folder in folders:
        for path in folder.glob(f"{_PARTIAL_PREFIX}*"):
            path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, if it exists, is on the disk."""
    with contextlib.suppress(FileNotFoundError):
        _fsync(path, os.O_RDWR)


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def write_bytes(path: Path, content: bytes) -> None:
    """Replace the file's content in one move."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Replace the file's text in one move."""
    write_bytes(path, text.encode())


def write_large(path: Path, content: memoryview) -> None:
    """Write a file through a few pages of the system's cache, which are used again and again.

    Filling new pages takes several times the processor's time, and evicts the training data.
    O_DIRECT would save the copy too, but virtual machines have gone down under it.
    """
    with path.open("wb") as file:
        for start in range(0, len(content), _PIECE_BYTES):
            if start and sys.platform == "linux":
                # This starts the disk on what is waiting, and frees only what has reached it.
                with contextlib.suppress(OSError):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with content[start : start + _PIECE_BYTES] as piece:
                file.write(piece)


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
