"""Arrays that `numpy.savez` wrote."""

from __future__ import annotations

import zipfile
import zlib

import numpy as np

from ...callbacks.core.errors import BadInputError
from ..config.fields import FullPath
from .arrays import KEYS, source_from
from .config import DataConfig
from .splits import Source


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
