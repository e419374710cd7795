"""The checkpoint format: file names, the checksum, and the `fitrig` group beside Keras's own.

State is held as strict JSON and arrays. There is no pickle, so loading runs no code.

docs/checkpoints.md describes the format.
"""

from __future__ import annotations

import errno
import json
import math
import os
import re
import zlib
from pathlib import Path
from typing import IO, Any, Callable, NamedTuple

import numpy as np

from ..core.errors import BadInputError
from ..storage.hdf5 import open_hdf5

_EPOCH = re.compile(
    r"epoch_(\d+(?:\.\d+)?(?:e-?\d+)?)(?:(?:\.weights)?\.h5|\.hdf5|\.keras|\.orbax)$"
)
_OWN = re.compile(r"step_(\d{8,})(?:_epoch_[\d.]+)?(?:(?:\.weights)?\.h5|\.orbax)")

FORMAT_VERSION = 1
# A checkpoint that Orbax writes is a folder. Its index is a file like any other, with no variables.
FOLDER_FORMAT_VERSION = 2
FOLDER_SUFFIX = ".orbax"
INDEX = "fitrig.h5"
GROUP = "fitrig"
METADATA = f"{GROUP}/metadata"
CHECKSUM = f"{GROUP}/checksum"

# The checksum is found by this mark, so that HDF5 is never asked to parse an unchecked file.
_MARK = b"\x89fitrig checksum crc32:"
BLANK_CHECKSUM = _MARK + b"00000000"

_BYTES_AT_ONCE = 2**18
# How h5py meets bytes that make no sense.
_PARSE_ERRORS = (OSError, KeyError, OverflowError, RuntimeError, TypeError, ValueError)


def checkpoint_name(step: int, epoch: float | None, suffix: str) -> str:
    """Return a name such as `step_00000120_epoch_1.5.weights.h5`."""
    if epoch is None:
        return f"step_{step:08d}{suffix}"
    return f"step_{step:08d}_epoch_{f'{epoch:.4f}'.rstrip('0').rstrip('.')}{suffix}"


def epoch_in_name(path: Path) -> float | None:
    match = _EPOCH.search(path.name)
    return float(match[1]) if match else None


def step_in_name(path: Path) -> int | None:
    """Return the step, if the name is one that fitrig gives."""
    match = _OWN.fullmatch(path.name)
    return int(match[1]) if match else None


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the files in a folder that are named as fitrig names them, in order of step."""
    try:
        paths = list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    steps = ((step_in_name(path), path) for path in paths)
    return [path for _, path in sorted(pair for pair in steps if pair[0] is not None)]


class DamagedCheckpointError(OSError):
    """A checkpoint has been read, and is not as it was written."""


class Verified(NamedTuple):
    """What a checkpoint holds, of which every byte has been checked."""

    checksum: str
    metadata: dict[str, Any]


def checksum_of(content: Any, offset: int) -> bytes:
    """Return the checksum that belongs at `offset`: that of all the file's other bytes."""
    crc32 = _fastest_crc32()
    with memoryview(content) as whole:
        crc = crc32(whole[offset + len(BLANK_CHECKSUM) :], crc32(whole[:offset]))
    return _MARK + b"%08x" % crc


def verify(path: Path, share: slice = slice(None)) -> Verified | None:
    """Check every byte of a checkpoint. Return None if fitrig did not write it.

    Args:
        path: The checkpoint.
        share: Of which of a folder's files to read the bytes. Workers can share that work.

    Raises:
        DamagedCheckpointError: If its bytes are wrong.
        OSError: If it cannot be read, which says nothing about its bytes.
        BadInputError: If it has a newer format.
    """
    if path.suffix == FOLDER_SUFFIX:
        return _verify_folder(path, share)
    with path.open("rb") as file:
        offset, stored = _find_checksum(file)
        is_whole = bool(stored) and stored == _checksum_of_file(file, offset)
    if not is_whole:
        if read_metadata(path) is None and not stored:
            return None
        raise DamagedCheckpointError(f"{path.name} is damaged: its checksum does not match")
    try:
        metadata = read_metadata(path)
    except DamagedCheckpointError as error:
        raise OSError(f"{path.name} is whole, but HDF5 failed: {error.__cause__}") from None
    if metadata is None:
        raise OSError(f"{path.name} is whole, but HDF5 did not find its metadata")
    return Verified(_digits(stored), metadata)


def _verify_folder(path: Path, share: slice) -> Verified | None:
    name = INDEX
    try:
        whole = verify(path / INDEX)
        if whole is None:
            raise FileNotFoundError
        for name, (size, crc) in list(whole.metadata["files"].items())[share]:
            if (path / name).stat().st_size != size or crc_of_file(path / name) != crc:
                raise DamagedCheckpointError
    except (DamagedCheckpointError, FileNotFoundError) as error:
        if step_in_name(path) is None and not (path / INDEX).exists():
            return None
        problem = "is missing" if isinstance(error, FileNotFoundError) else "has changed"
        raise DamagedCheckpointError(f"{path.name} is damaged: its {name} {problem}") from None
    return whole


def index_of(path: Path) -> Path:
    """Return the file that holds a checkpoint's metadata."""
    return path / INDEX if path.suffix == FOLDER_SUFFIX else path


def crc_of_file(path: Path) -> int:
    crc32, crc = _fastest_crc32(), 0
    with path.open("rb") as file:
        while piece := file.read(_BYTES_AT_ONCE):
            crc = crc32(piece, crc)
    return crc


def stored_checksum(path: Path) -> str | None:
    """Return the checksum that a file claims to have, without reading the rest of it."""
    with index_of(path).open("rb") as file:
        return _digits(_find_checksum(file)[1]) or None


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return a checkpoint's metadata, unchecked, or None if fitrig did not write it.

    It raises what `verify` does.
    """
    try:
        with open_hdf5(index_of(path)) as file:
            if GROUP not in file or "format_version" not in file[GROUP].attrs:
                return None
            version = int(file[GROUP].attrs["format_version"])
            if version <= FOLDER_FORMAT_VERSION:
                metadata: dict[str, Any] = json.loads(file[METADATA][()].tobytes())
                return metadata
    except _PARSE_ERRORS as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # That is a wild offset.
            raise
        raise DamagedCheckpointError(f"{path.name} is damaged: {error}") from error
    raise BadInputError(
        f"{path} has checkpoint format {version}, and this fitrig reads up to "
        f"{FOLDER_FORMAT_VERSION}. Upgrade fitrig."
    )


def _fastest_crc32() -> Callable[..., int]:
    """Return a CRC-32 function.

    zlib-ng gives the same sum in a third of the time. The library does not depend on it.
    """
    try:
        from zlib_ng import zlib_ng
    except ImportError:
        return zlib.crc32
    return zlib_ng.crc32


def _checksum_of_file(file: IO[bytes], offset: int) -> bytes:
    """Return `checksum_of` a file's content, which is read a piece at a time."""
    crc32, crc = _fastest_crc32(), 0
    for start, stop in ((0, offset), (offset + len(BLANK_CHECKSUM), file.seek(0, os.SEEK_END))):
        file.seek(start)
        for at in range(start, stop, _BYTES_AT_ONCE):
            crc = crc32(file.read(min(_BYTES_AT_ONCE, stop - at)), crc)
    return _MARK + b"%08x" % crc


def _find_checksum(file: IO[bytes]) -> tuple[int, bytes]:
    """Return the offset of the last mark, and the mark with its digits; b"" if there is none."""
    for end in range(file.seek(0, os.SEEK_END), 0, -_BYTES_AT_ONCE):
        start = file.seek(max(end - _BYTES_AT_ONCE, 0))
        found = file.read(end - start + len(_MARK) - 1).rfind(_MARK)
        if found >= 0:
            return file.seek(start + found), file.read(len(BLANK_CHECKSUM))
    return 0, b""


def _digits(checksum: bytes) -> str:
    return checksum[len(_MARK) :].decode("ascii", "replace")


def encode(value: Any, arrays: list[Any]) -> Any:
    """Return `value` in JSON's types. Its arrays are added to `arrays`, and named by position."""
    if isinstance(value, np.generic) and not isinstance(value, (float, str)):
        return {"$scalar": encode(np.asarray(value), arrays)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufV":
        arrays.append(value)
        return {"$array": len(arrays) - 1, "dtype": value.dtype.name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(float(value))}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item, arrays) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: encode(item, arrays) for key, item in value.items()}
    raise TypeError(
        f"A checkpoint cannot hold a {type(value).__name__}. State is made of numbers, text, None, "
        "NumPy arrays, lists, and dicts with text as keys."
    )


def decode(value: Any, array: Callable[[int], Any]) -> Any:
    """Undo `encode`. Tuples come back as lists."""
    if isinstance(value, list):
        return [decode(item, array) for item in value]
    if not isinstance(value, dict):
        return value
    if "$float" in value:
        return float(value["$float"])
    if "$scalar" in value:
        return decode(value["$scalar"], array)[()]
    if "$array" in value:
        return array(value["$array"]).view(value["dtype"])
    return {key: decode(item, array) for key, item in value.items()}
