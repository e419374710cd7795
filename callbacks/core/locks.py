"""A lock that the operating system releases when its process dies."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
import time
from pathlib import Path
from typing import Iterator

# A POSIX record lock belongs to its process: data loaders forked from the trainer do not inherit
# it, and it works over NFS. But the process itself can take it twice, and loses it by closing any
# descriptor of the file. So the locks of this process are listed here.
_held: set[Path] = set()
_one_thread = threading.RLock()

_BUSY = (errno.EACCES, errno.EAGAIN)
_SECONDS_BETWEEN_TRIES = 0.005


class FileLock:
    """An exclusive lock on a file, held between `acquire` and `release`."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """Take the lock without waiting. Return whether this object now holds it."""
        with _one_thread:
            if self._descriptor is not None:
                return True
            if self._path in _held:
                return False
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _lock(descriptor)
            except OSError as error:
                # Any other error is a file system without locks, on which training must still work.
                if error.errno in _BUSY:
                    os.close(descriptor)
                    return False
            self._descriptor = descriptor
            _held.add(self._path)
            return True

    def release(self) -> None:
        with _one_thread:
            if self._descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(self._descriptor)
                self._descriptor = None
                _held.discard(self._path)

    def is_held(self) -> bool | None:
        """Return whether anybody holds it, without taking it; None if that cannot be known."""
        with _one_thread:
            if self._path in _held:
                return True
            try:
                descriptor = os.open(self._path, os.O_RDONLY)
            except OSError as error:
                return False if isinstance(error, FileNotFoundError) else None
            try:
                _test(descriptor)
            except OSError as error:
                return True if error.errno in _BUSY else None
            finally:
                os.close(descriptor)
            return False


@contextlib.contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Wait until no other thread or process is inside a block for this file."""
    path.parent.mkdir(exist_ok=True)
    lock = FileLock(path)
    while not lock.acquire():
        time.sleep(_SECONDS_BETWEEN_TRIES)
    try:
        yield
    finally:
        lock.release()


def _test(descriptor: int) -> None:
    if sys.platform == "win32":
        _lock(descriptor)  # Closing the file lets go again.
    else:
        os.lockf(descriptor, os.F_TEST, 0)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
