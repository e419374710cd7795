"""Writing checkpoint files: an HDF5 image in memory, and the thread that puts it on disk.

h5py lays the file out once. After that a checkpoint costs training one copy of the values, and the
background thread one write, during which it does not hold Python's lock.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
import threading
from pathlib import Path
from typing import Any, Callable, Mapping, Tuple

import h5py
import numpy as np

from ..storage.files import replacing, write_large
from .format import BLANK_CHECKSUM, CHECKSUM, FORMAT_VERSION, GROUP, METADATA, checksum_of

# The shape and the NumPy type of each dataset, by its path.
Shapes = Mapping[str, Tuple[Tuple[int, ...], Any]]

# Far more than HDF5 needs for a group or a dataset. Memory that is never touched costs nothing.
_BYTES_AN_OBJECT = 4096

# Training comes first, but on a busy core a write still gets a tenth of the time.
_NICENESS = 10


class FileImage:
    """The bytes of one checkpoint.

    Attributes:
        arrays: Each dataset, as an array on those bytes.
    """

    def __init__(
        self, groups: Mapping[str, Mapping[str, Any]], shapes: Shapes, room: int, base: Any = b""
    ) -> None:
        """Lay out the file.

        Args:
            groups: The groups, each with its attributes.
            shapes: The datasets.
            room: How many bytes the metadata may take.
            base: The bytes of an HDF5 file to add all that to, if Keras has written a part itself.
        """
        self.shapes = shapes
        self.room = room
        values = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values())
        objects = 16 + sum(1 + name.count("/") for name in (*groups, *shapes))
        size = len(base) + values + room + objects * _BYTES_AN_OBJECT + len(str(groups))
        self._bytes = _MemoryFile(-1, size)
        self._bytes.write(base)
        with h5py.File(self._bytes, "r+" if len(base) else "w") as file:
            for name, attributes in groups.items():
                file.require_group(name).attrs.update(attributes)
            offsets = _add_datasets(file, shapes, room)
        self.arrays = {
            name: np.ndarray(shape, dtype, self._bytes, offsets[name])
            for name, (shape, dtype) in shapes.items()
        }
        self._metadata_at, self._checksum_at = offsets[METADATA], offsets[CHECKSUM]

    def set_metadata(self, text: bytes) -> None:
        self._bytes[self._metadata_at : self._metadata_at + self.room] = text.ljust(self.room)

    def write(self, path: Path) -> None:
        """Add the checksum, and write the file so that it appears whole or not at all."""
        at = self._checksum_at
        with memoryview(self._bytes)[: self._bytes.length] as content:
            content[at : at + len(BLANK_CHECKSUM)] = checksum_of(content, at)
            with replacing(path) as partial:
                write_large(partial, content)


def _add_datasets(file: Any, shapes: Shapes, room: int) -> dict[str, int]:
    """Make room in a file for datasets, then the metadata and the checksum. Return the offsets."""
    file.require_group(GROUP).attrs["format_version"] = FORMAT_VERSION
    byte = np.dtype(np.uint8)
    closing = {METADATA: ((room,), byte), CHECKSUM: ((len(BLANK_CHECKSUM),), byte)}
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    links = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    links.set_create_intermediate_group(True)
    offsets = {}
    for name, (shape, dtype) in {**shapes, **closing}.items():
        stored = (
            dtype
            if dtype.kind in "biufc" and dtype.isbuiltin == 1
            else np.dtype((np.void, dtype.itemsize))
        )
        kind, space = h5py.h5t.py_create(stored, logical=True), h5py.h5s.create_simple(shape)
        dataset = h5py.h5d.create(file.id, name.encode(), kind, space, settings, links)
        offsets[name] = dataset.get_offset() or 0  # An empty one has none.
        if dtype.name == "bfloat16":
            file[name].attrs["dtype"] = "bfloat16"  # Keras's own mark.
    return offsets


class _MemoryFile(mmap.mmap):
    """Memory that HDF5 takes for a file, which is as long as the part that is in use."""

    length = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> Any:
        if whence == os.SEEK_END:
            return super().seek(self.length + offset)
        return super().seek(offset + self.tell() * (whence == os.SEEK_CUR))

    def write(self, content: Any) -> int:
        written = super().write(content)
        self.length = max(self.length, self.tell())
        return written

    def truncate(self, length: int) -> None:
        self.length = length

    def flush(self, *_: Any) -> None:
        """Do nothing, since there is no file behind this memory."""


class BackgroundWriter:
    """Runs one job at a time on a thread. The job's error is raised by `poll` or `wait`."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._error: BaseException | None = None

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        self._done.clear()
        # Not a daemon, so that the process cannot exit before the file is whole.
        self._thread = threading.Thread(target=self._run, args=(job,), name="fitrig-checkpoint")
        self._thread.daemon = False
        self._thread.start()

    def poll(self) -> None:
        """Raise the error of a job that has ended."""
        if self._thread is not None and self._done.is_set():
            self.wait()

    def wait(self) -> None:
        """Wait for the job, if there is one, and raise its error."""
        if self._thread is not None:
            self._done.wait()  # After a Ctrl-C, `join` can take a live thread for ended.
            self._thread = None
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self, job: Callable[[], None]) -> None:
        if sys.platform == "linux":  # Only there does a thread have a priority of its own.
            with contextlib.suppress(OSError):
                os.nice(_NICENESS)
        try:
            job()
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()
