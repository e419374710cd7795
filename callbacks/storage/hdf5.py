"""Using HDF5 without letting it open a file by name.

It would lock the file, which some network file systems refuse. No lock is needed, since a
checkpoint never changes once it has its name. And HDF5 does not recover from a failed write, so it
writes only to memory.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterator

import h5py


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    """Yield the `h5py.File`, for reading."""
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        yield file
