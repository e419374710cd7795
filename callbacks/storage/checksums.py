"""A checkpoint's checksum, and the placeholder of a checkpoint that is only in a bucket."""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import IO, Any, Callable

from .files import partial_folder, remove, write_bytes

# A checkpoint that Orbax writes is a folder. Its index is a file like any other, with no variables.
FOLDER_SUFFIX = ".orbax"
INDEX = "fitrig.h5"

# The checksum is found by this mark, so that HDF5 is never asked to parse an unchecked file.
_MARK = b"\x89fitrig checksum crc32:"
BLANK_CHECKSUM = _MARK + b"00000000"
_PLACEHOLDER = b"This stands for a checkpoint that is in the run's bucket.\n"
_BYTES_AT_ONCE = 2**18
_BYTES_IN_A_SEARCH = 2**15  # The mark is near the file's end.


def index_of(path: Path) -> Path:
    """Return the file that holds a checkpoint's metadata."""
    return path / INDEX if path.suffix == FOLDER_SUFFIX else path


def checksum_of(content: Any, offset: int) -> bytes:
    """Return the checksum that belongs at `offset`: that of all the file's other bytes."""
    crc32 = fastest_crc32()
    with memoryview(content) as whole:
        crc = crc32(whole[offset + len(BLANK_CHECKSUM) :], crc32(whole[:offset]))
    return _MARK + b"%08x" % crc


def check_file(path: Path) -> tuple[str, bool]:
    """Return the checksum that a file claims to have, if any, and whether its bytes have it."""
    with path.open("rb") as file:
        offset, stored = _find_checksum(file)
        if not stored:
            return "", False
        end = file.seek(0, os.SEEK_END)
        crc = _crc_of(file, offset + len(BLANK_CHECKSUM), end, _crc_of(file, 0, offset))
    return _digits(stored) or "?", stored == _MARK + b"%08x" % crc


def crc_of_file(path: Path) -> int:
    with path.open("rb") as file:
        return _crc_of(file, 0, file.seek(0, os.SEEK_END))


def stored_checksum(path: Path) -> str | None:
    """Return the checksum that a file claims to have, without reading the rest of it."""
    with index_of(path).open("rb") as file:
        return _digits(_find_checksum(file)[1]) or None


def leave_placeholder(path: Path, checksum: str) -> None:
    """Put a few bytes in a checkpoint's place. They can be listed, fingerprinted and deleted."""
    content = _PLACEHOLDER + _MARK + checksum.encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != FOLDER_SUFFIX:
        write_bytes(path, content)
        return
    partial = partial_folder(path)
    remove(partial)
    partial.mkdir()
    (partial / INDEX).write_bytes(content)
    remove(path)
    partial.rename(path)


def is_placeholder(path: Path) -> bool:
    try:
        with index_of(path).open("rb") as file:
            return file.read(len(_PLACEHOLDER)) == _PLACEHOLDER
    except OSError:
        return False


def fastest_crc32() -> Callable[..., int]:
    """Return a CRC-32 function.

    zlib-ng gives the same sum in a third of the time. The library does not depend on it.
    """
    try:
        from zlib_ng import zlib_ng
    except ImportError:
        return zlib.crc32
    return zlib_ng.crc32


def _crc_of(file: IO[bytes], start: int, stop: int, crc: int = 0) -> int:
    crc32 = fastest_crc32()
    file.seek(start)
    for at in range(start, stop, _BYTES_AT_ONCE):
        crc = crc32(file.read(min(_BYTES_AT_ONCE, stop - at)), crc)
    return crc


def _find_checksum(file: IO[bytes]) -> tuple[int, bytes]:
    """Return the offset of the last mark, and the mark with its digits; b"" if there is none."""
    size = min(_BYTES_AT_ONCE, _BYTES_IN_A_SEARCH)
    for end in range(file.seek(0, os.SEEK_END), 0, -size):
        start = file.seek(max(end - size, 0))
        found = file.read(end - start + len(_MARK) - 1).rfind(_MARK)
        if found >= 0:
            return file.seek(start + found), file.read(len(BLANK_CHECKSUM))
    return 0, b""


def _digits(checksum: bytes) -> str:
    return checksum[len(_MARK) :].decode("ascii", "replace")
