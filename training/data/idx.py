"""The idx format of MNIST and its kin: a header of sizes, then bytes."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...callbacks.core.errors import BadInputError
from ..config.fields import FullPath
from .arrays import source_from
from .config import DataConfig
from .splits import Source

# What each file's name holds, as in `t10k-images-idx3-ubyte.gz` or `emnist-digits-test-images...`.
_NAMES = {
    "x_train": "train.images.idx",
    "y_train": "train.labels.idx",
    "x_test": "(t10k|test).images.idx",
    "y_test": "(t10k|test).labels.idx",
}


class Idx(DataConfig):
    path: FullPath
    """A folder with the four files."""

    def read(self) -> Source:
        return source_from(read_idx_folder(Path(self.path)), self.path)


def read_idx_folder(folder: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays of the four usual files, which may be gzipped."""
    files = sorted(p for p in folder.glob("[!.]*") if p.is_file())
    arrays = {}
    for key, pattern in _NAMES.items():
        found = [path for path in files if re.search(pattern, path.name.lower())]
        if len({path.name.removesuffix(".gz").replace(".", "-") for path in found}) != 1:
            example = pattern.replace("(t10k|test)", "t10k").replace(".", "-")
            raise BadInputError(
                f"data.path {folder} needs one file named like {example}..., and has {len(found)}."
            )
        arrays[key] = _read_idx(found[0])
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
