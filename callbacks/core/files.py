"""Writing files so that a crash leaves the old one or the new one, and never a part."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any, Iterator

_PARTIAL_PREFIX = ".partial-"
_SECONDS_BETWEEN_WRITES = 0.2
_PIECE_BYTES = 8 * 2**20


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the same folder, and remove whatever is left there."""
    # The name keeps its ending, from which Keras picks the file format.
    partial = path.with_name(f"{_PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`; once it is written, fsync it and rename it."""
    try:
        with scratch_beside(path) as partial:
            yield partial
            _fsync(partial, os.O_RDWR)
            os.replace(partial, path)
    except OSError as error:
        if error.errno:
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


def cut_lines(path: Path, size: int) -> None:
    """Cut a file, if it exists, back to its last whole line within `size` bytes."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = min(size, file.seek(0, os.SEEK_END))
        while end > 0:
            start = file.seek(max(end - 4096, 0))
            newline = file.read(end - start).rfind(b"\n")
            end = start + newline + 1
            if newline >= 0:
                break
        file.truncate(end)


def write_text(path: Path, text: str) -> None:
    """Replace the file's text in one move."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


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


def append_text(path: Path, text: str, mend: bool = False) -> None:
    """Add whole lines to a file. With `mend`, first drop a line that a crash has torn."""
    if mend:
        cut_lines(path, sys.maxsize)
    with path.open("ab") as file:
        file.write(text.encode())


class LineLog:
    """A file that grows by whole lines, which reach it within a fraction of a second."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting: list[str] = []
        self._written_at = -math.inf

    def add(self, lines: str) -> None:
        self._waiting.append(lines)
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            text, self._waiting = "".join(self._waiting), []
            append_text(self.path, text)
            self._written_at = time.monotonic()


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a JSON Lines file, passing over any that a crash has torn."""
    rows = []
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                row = json.loads(line)
                if isinstance(row, dict):
                    rows.append(row)
    return rows


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
