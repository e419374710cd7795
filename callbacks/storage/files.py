"""Writing files so that a crash leaves the old one or the new one, and never a part."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import uuid
from pathlib import Path
from typing import Iterator

_PARTIAL_PREFIX = ".partial-"
_PARTIAL = re.compile(rf"\{_PARTIAL_PREFIX}([0-9a-f]{{8}}(-.*)?|step_\d{{8}}.*)")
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
    _sync_folder(path.parent)


def partial_folder(path: Path) -> Path:
    """Return where a folder is written before it gets its name. All workers find the same."""
    return path.with_name(f"{_PARTIAL_PREFIX}{path.name}")


def put_folder_in_place(partial: Path, path: Path, spare: Path) -> None:
    """Give a folder whose files are on the disk its name.

    A folder that has the name already cannot be replaced in one move, so it is first renamed to
    `spare`, and then deleted.
    """
    for folder in (partial, *filter(Path.is_dir, partial.rglob("*"))):
        _sync_folder(folder)
    if path.exists():
        remove(spare)
        os.replace(path, spare)
    os.replace(partial, path)
    _sync_folder(path.parent)
    remove(spare)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there. A crash leaves no part of it under its name."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(_out_of_sight(path))
    else:
        path.unlink(missing_ok=True)


def remove_partials(*folders: Path) -> None:
    """Remove the temporary files that a killed process has left."""
    for folder in folders:
        for path in folder.glob(f"{_PARTIAL_PREFIX}*"):
            if _PARTIAL.fullmatch(path.name):
                remove(path)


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


def _out_of_sight(path: Path) -> Path:
    return path.replace(path.with_name(f"{_PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}"))


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        _fsync(folder, os.O_RDONLY)


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
