"""Writing checkpoint files: an HDF5 image in memory, and the thread that puts it on disk.

h5py lays the file out once, in the background if there is time. After that a checkpoint costs
training one copy of the values, and the background thread one write, during which it does not hold
Python's lock.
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

from ..core.process import at_fork
from ..storage.checksums import BLANK_CHECKSUM, checksum_of
from ..storage.files import replacing, write_large
from .format import CHECKSUM, FORMAT_VERSION, GROUP, METADATA

# The shape and the NumPy type of each dataset, by its path.
Shapes = Mapping[str, Tuple[Tuple[int, ...], Any]]

# Far more than HDF5 needs for a group or a dataset. Memory that is never touched costs nothing.
_BYTES_AN_OBJECT = 4096

# Training comes first, but on a busy core a write still gets a tenth of the time.
_NICENESS = 10


# A child that is forked while another thread is inside h5py could never use h5py itself.
_inside_h5py = threading.RLock()


class FileImage:
    """The bytes of one checkpoint: the model's values, and after them the metadata.

    Attributes:
        arrays: Each of the values, as an array on those bytes.
    """

    def __init__(
        self,
        groups: Mapping[str, Mapping[str, Any]],
        shapes: Shapes,
        room: int,
        version: int = FORMAT_VERSION,
        base: Any = b"",
    ) -> None:
        """Lay out the values.

        Args:
            groups: The groups, each with its attributes.
            shapes: The datasets.
            room: The most that `room_for` may say of the metadata.
            version: The version of the checkpoint format.
            base: The bytes of an HDF5 file to extend, if Keras has written a part of the file.
        """
        self.shapes = shapes
        self.room = room
        others = (16 + sum(1 + name.count("/") for name in groups)) * _BYTES_AN_OBJECT
        self._bytes = _MemoryFile(-1, len(base) + _size(shapes) + room + others + len(str(groups)))
        self._bytes.write(base)
        with _inside_h5py, h5py.File(self._bytes, "r+" if len(base) else "w") as file:
            for name, attributes in groups.items():
                file.require_group(name).attrs.update(attributes)
            file.require_group(GROUP).attrs["format_version"] = version
            self.arrays = self._add(file, shapes)
        self._bytes.remember()
        self._closing: dict[str, Any] = {}

    @staticmethod
    def room_for(text: bytes, arrays: Mapping[str, Any]) -> int:
        """Return how many bytes some metadata may take."""
        return 2 * len(text) + _size(_shapes_of(arrays))

    def touch(self) -> None:
        """Have the system provide the memory now, which takes several times as long as a copy."""
        for array in self.arrays.values():
            array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0

    def set_metadata(self, text: bytes, arrays: Mapping[str, Any]) -> None:
        """Put in the metadata's text and its arrays. They are laid out anew unless they fit."""
        closing, shapes = self._closing, _shapes_of(arrays)
        held = {name: each for name, each in closing.items() if name not in (METADATA, CHECKSUM)}
        if not closing or len(closing[METADATA]) < len(text) or _shapes_of(held) != shapes:
            byte = np.dtype(np.uint8)
            last = {METADATA: ((2 * len(text),), byte), CHECKSUM: ((len(BLANK_CHECKSUM),), byte)}
            self._closing = {}
            self._bytes.go_back()
            with _inside_h5py, h5py.File(self._bytes, "r+") as file:
                self._closing = closing = self._add(file, {**shapes, **last})
        closing[METADATA][:] = np.frombuffer(text.ljust(len(closing[METADATA])), np.uint8)
        for name, array in arrays.items():
            np.copyto(closing[name], array)

    def write(self, path: Path) -> None:
        """Add the checksum, and write the file so that it appears whole or not at all."""
        at = self._last_offset
        with memoryview(self._bytes)[: self._bytes.length] as content:
            content[at : at + len(BLANK_CHECKSUM)] = checksum_of(content, at)
            with replacing(path) as partial:
                write_large(partial, content)

    def _add(self, file: Any, shapes: Shapes) -> dict[str, Any]:
        arrays = {}
        for name, offset in _add_datasets(file, shapes).items():
            arrays[name] = np.ndarray(*shapes[name], self._bytes, offset)
            self._last_offset = offset
        return arrays


def _shapes_of(arrays: Mapping[str, Any]) -> Shapes:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def _size(shapes: Shapes) -> int:
    values = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values())
    return int(values + sum(1 + name.count("/") for name in shapes) * _BYTES_AN_OBJECT)


def _add_datasets(file: Any, shapes: Shapes) -> dict[str, int]:
    """Make room in a file for datasets, and return their offsets."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    links = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    links.set_create_intermediate_group(True)
    offsets = {}
    for name, (shape, dtype) in shapes.items():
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
    _remembered: tuple[int, list[tuple[int, bytes]]] | None = None

    def remember(self) -> None:
        """Note the file's present content, so that `go_back` can restore it."""
        self._remembered = self.length, []

    def go_back(self) -> None:
        """Undo each `write` since `remember`."""
        assert self._remembered is not None
        length, replaced = self._remembered
        while replaced:
            at, content = replaced.pop()
            self[at : at + len(content)] = content
        # The old checksum must not be found, nor old metadata be left in the gaps.
        self[length : self.length] = bytes(self.length - length)
        self.length = length

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> Any:
        if whence == os.SEEK_END:
            return super().seek(self.length + offset)
        return super().seek(offset + self.tell() * (whence == os.SEEK_CUR))

    def write(self, content: Any) -> int:
        if self._remembered is not None:
            at = self.tell()
            self._remembered[1].append((at, self[at : at + len(content)]))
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

    def join(self) -> None:
        """Wait for the job, if there is one, and leave its error for later."""
        if self._thread is not None:
            self._done.wait()  # After a Ctrl-C, the thread's `join` can take it for ended.
            self._thread.join()

    def wait(self) -> None:
        """Wait for the job, if there is one, and raise its error."""
        self.join()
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


def _unlock_in_child() -> None:
    global _inside_h5py
    _inside_h5py = threading.RLock()


at_fork(
    _unlock_in_child,
    before=lambda: _inside_h5py.acquire(),
    after_in_parent=lambda: _inside_h5py.release(),
)
