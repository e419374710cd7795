"""Using HDF5 without letting it open a file by name.

It would lock the file, which some network file systems refuse. No lock is needed, since a
checkpoint never changes once it has its name. And HDF5 does not recover from a failed write, so it
writes only to memory.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
from pathlib import Path
from typing import IO, Any, Iterator

import h5py

from ..core.forks import at_fork

_one_thread = threading.RLock()


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    """Yield the `h5py.File`, for reading."""
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        yield file


def load_weights(model: Any, path: Path) -> None:
    """Call `model.load_weights`."""
    with path.open("rb") as raw, _standing_in(raw, path):
        model.load_weights(str(path))


def saved_weights(model: Any, path: Path) -> io.BytesIO:
    """Return what `model.save_weights` would write to a path."""
    content = io.BytesIO()
    with _standing_in(content, path):
        model.save_weights(str(path))
    # A model's own `save_weights` may have got there in another way.
    return content if content.seek(0, os.SEEK_END) else io.BytesIO(path.read_bytes())


@contextlib.contextmanager
def _standing_in(raw: IO[bytes], path: Path) -> Iterator[None]:
    """Give Keras, which takes only a name, an open file when it asks h5py for that name."""

    with _one_thread, contextlib.ExitStack() as closers:

        class File(h5py.File):  # type: ignore[misc]
            def __init__(self, name: Any, *arguments: Any, **options: Any) -> None:
                is_ours = isinstance(name, (str, os.PathLike)) and Path(name) == path
                super().__init__(raw if is_ours else name, *arguments, **options)
                if is_ours:
                    closers.callback(self.close)  # After an error, Keras leaves it open.

        closers.callback(setattr, h5py, "File", h5py.File)
        h5py.File = File
        yield


def _unlock_in_child() -> None:
    global _one_thread
    _one_thread = threading.RLock()


at_fork(_unlock_in_child)
