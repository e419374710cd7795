"""The `fitrig` group, which a checkpoint holds beside what Keras saves.

docs/checkpoints.md describes the format.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import zlib
from pathlib import Path
from typing import Any, Callable

import h5py

from ..core.errors import BadInputError

FORMAT_VERSION = 1
GROUP = "fitrig"
METADATA = f"{GROUP}/metadata"
CHECKSUM = f"{GROUP}/checksum"

# The checksum is found by this mark, so that HDF5 is never asked to parse an unchecked file.
_MARK = b"\x89fitrig checksum crc32:"
BLANK_CHECKSUM = _MARK + b"00000000"


class DamagedCheckpointError(OSError):
    """A checkpoint is not as it was written."""


def checksum_of(content: Any, offset: int) -> bytes:
    """Return the checksum that belongs at `offset`: that of all the file's other bytes."""
    crc32 = _fastest_crc32()
    with memoryview(content) as whole:
        crc = crc32(whole[offset + len(BLANK_CHECKSUM) :], crc32(whole[:offset]))
    return _MARK + b"%08x" % crc


def verify(path: Path) -> str | None:
    """Check every byte of a checkpoint. Return its checksum, or None if fitrig did not write it.

    Raises:
        DamagedCheckpointError: If it is damaged or cannot be read.
        BadInputError: If it has a newer format.
    """
    stored = _stored_checksum(path, check=True)
    try:
        is_ours = read_metadata(path) is not None
    except OSError as error:
        raise DamagedCheckpointError(f"{path.name} is damaged: {error}") from None
    if not stored and (is_ours or stored is not None):
        raise DamagedCheckpointError(f"{path.name} is damaged: its checksum does not match")
    return stored


def stored_checksum(path: Path) -> str | None:
    """Return the checksum that a file claims to have, without reading the rest of it."""
    return _stored_checksum(path, check=False)


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return a checkpoint's metadata, or None if fitrig did not write it.

    Raises:
        OSError: If it cannot be read.
        BadInputError: If it has a newer format.
    """
    try:
        with h5py.File(path, "r") as file:
            if GROUP not in file or "format_version" not in file[GROUP].attrs:
                return None
            version = int(file[GROUP].attrs["format_version"])
            if version <= FORMAT_VERSION:
                metadata: dict[str, Any] = json.loads(file[METADATA][()].tobytes())
                return metadata
    except (KeyError, RuntimeError, TypeError, ValueError) as error:  # How h5py meets damage.
        raise OSError(str(error)) from None
    raise BadInputError(
        f"{path} has checkpoint format {version}, and this fitrig reads up to {FORMAT_VERSION}. "
        "Upgrade fitrig."
    )


def _fastest_crc32() -> Callable[..., int]:
    """zlib-ng gives the same sum in a third of the time. The library does not depend on it."""
    try:
        from zlib_ng import zlib_ng
    except ImportError:
        return zlib.crc32
    return zlib_ng.crc32


def _stored_checksum(path: Path, check: bool) -> str | None:
    """Return the checksum; None if there is none, and "" if it is checked and wrong."""
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:  # noqa: SIM117
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            offset = content.rfind(_MARK)
            if offset >= 0:
                stored = content[offset : offset + len(BLANK_CHECKSUM)]
                wrong = check and stored != checksum_of(content, offset)
                return "" if wrong else stored[len(_MARK) :].decode("ascii", "replace")
    return None
