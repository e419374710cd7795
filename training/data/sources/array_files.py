"""Arrays in files: those of `numpy.savez`, and the idx format of MNIST and its kin."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....callbacks.core.errors import BadInputError
from ...fields.sections import FullPath
from ..arrays import KEYS, source_from
from ..config import DataConfig
from ..splits import Source

# What each file's name holds, as in `t10k-images-idx3-ubyte.gz` or `emnist-digits-test-images...`.
_NAMES = {
    "x_train": "train.images.idx",
    "y_train": "train.labels.idx",
    "x_test": "(t10k|test).images.idx",
    "y_test": "(t10k|test).labels.idx",
}


class Npz(DataConfig):
    path: FullPath
    """A file with `x_train`, `y_train`, `x_test` and `y_test`."""

    def read(self) -> Source:
        return read_npz(self.path)


def read_npz(path: str) -> Source:
    try:
        with open(path, "rb") as raw:
            if not zipfile.is_zipfile(raw):
                raise ValueError("it is not an .npz file, or only the start of one")
            raw.seek(0)
            # Never unpickle: an array of objects can run code as it is loaded.
            with np.load(raw, allow_pickle=False) as file:
                names = {name.lower(): name for name in file.files}
                arrays = {key: file[names[key]] for key in KEYS if key in names}
    except OSError as error:
        raise BadInputError(f"Cannot read data.path {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInputError(f"Cannot read data.path {path}: {error}.") from None
    missing = [key for key in KEYS if key not in arrays]
    if missing:
        raise BadInputError(
            f"{path} lacks {', '.join(missing)}. It holds {', '.join(names.values()) or 'nothing'}."
        )
    return source_from(arrays, path)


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
