"""The idx format of MNIST and its kin: a header of sizes, then bytes."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...callbacks.core.errors import BadInputError

_STEMS = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def read_idx_folder(folder: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays of the four usual files, which may be gzipped."""
    arrays = {}
    for key, stem in _STEMS.items():
        names = (stem + ".gz", stem, stem.replace("-idx", ".idx"))
        path = next((folder / name for name in names if (folder / name).is_file()), None)
        if path is None:
            raise BadInputError(f"data.path {folder} has no {stem} or {stem}.gz.")
        arrays[key] = _read_idx(path)
    return arrays


def _read_idx(path: Path) -> NDArray[Any]:
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        if not raw.startswith(b"\0\0\x08"):
            raise ValueError("it is not an idx file of bytes")
        shape = struct.unpack_from(f">{raw[3]}I", raw, 4)
        values = np.frombuffer(raw, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values)} of {math.prod(shape)} values")
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise BadInputError(f"Cannot read {path}: {error}.") from None
    return values.reshape(shape)
