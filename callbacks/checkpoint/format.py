"""The checkpoint format: file names, the checksum, and the `fitrig` group beside Keras's own.

State is held as strict JSON and arrays. There is no pickle, so loading runs no code.

docs/checkpoints.md describes the format.
"""

from __future__ import annotations

import errno
import json
import math
import re
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np

from ..core.errors import BadInputError
from ..storage.checksums import FOLDER_SUFFIX, INDEX, check_file, crc_of_file, index_of
from ..storage.hdf5 import open_hdf5

_EPOCH = re.compile(
    r"epoch_(\d+(?:\.\d+)?(?:e-?\d+)?)(?:(?:\.weights)?\.h5|\.hdf5|\.keras|\.orbax)$"
)
_OWN = re.compile(r"step_(\d{8,})(?:_epoch_[\d.]+)?(?:(?:\.weights)?\.h5|\.orbax)")

FORMAT_VERSION = 1
FOLDER_FORMAT_VERSION = 2  # That of a checkpoint that Orbax writes.
TRAINABLE_FORMAT_VERSION = 3  # That of a checkpoint that leaves the frozen weights out.
GROUP = "fitrig"
METADATA = f"{GROUP}/metadata"
CHECKSUM = f"{GROUP}/checksum"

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


def verify(path: Path, share: slice = slice(None)) -> Verified | None:
    """Check every byte of a checkpoint. Return None if fitrig did not write it.

    Args:
        path: The checkpoint.
        share: Which of a folder's files to read, so that workers can share the work.

    Raises:
        DamagedCheckpointError: If its bytes are wrong.
        OSError: If it cannot be read, which says nothing about its bytes.
        BadInputError: If it has a newer format.
    """
    if path.suffix == FOLDER_SUFFIX:
        return _verify_folder(path, share)
    stored, is_whole = check_file(path)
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
    return Verified(stored, metadata)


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


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return a checkpoint's metadata, unchecked, or None if fitrig did not write it.

    The errors are those of `verify`.
    """
    try:
        with open_hdf5(index_of(path)) as file:
            if GROUP not in file or "format_version" not in file[GROUP].attrs:
                return None
            version = int(file[GROUP].attrs["format_version"])
            if version <= TRAINABLE_FORMAT_VERSION:
                metadata: dict[str, Any] = json.loads(file[METADATA][()].tobytes())
                return metadata
    except _PARSE_ERRORS as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # That is a wild offset.
            raise
        raise DamagedCheckpointError(f"{path.name} is damaged: {error}") from error
    raise BadInputError(
        f"{path} has checkpoint format {version}, and this fitrig reads up to "
        f"{TRAINABLE_FORMAT_VERSION}. Upgrade fitrig."
    )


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
