"""A lock that the operating system releases when its process dies."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import sys
import threading
import time
from pathlib import Path
from typing import Iterator

from .forks import at_fork

# The locks of this process. Its threads must take turns also on a file system without locks.
_held: dict[Path, FileLock] = {}
_one_thread = threading.RLock()

_BUSY = (errno.EACCES, errno.EAGAIN)
_SECONDS_BETWEEN_TRIES = 0.005
_F_OFD_SETLK = 37  # Python 3.8 has no name for it.


class FileLock:
    """An exclusive lock on a file, held between `acquire` and `release`.

    It belongs to the open file. A classic POSIX lock belongs to the process, which loses it when
    any of its code reads that file, as a backup of the folder does.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """Take the lock without waiting. Return whether this object now holds it."""
        with _one_thread:
            if self._path in _held:
                return _held[self._path] is self
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _set_lock(descriptor, True)
            except OSError as error:
                # Any other error is a file system without locks, on which training must still work.
                if error.errno in _BUSY:
                    os.close(descriptor)
                    return False
            self._descriptor, _held[self._path] = descriptor, self
            return True

    def release(self) -> None:
        with _one_thread:
            if self._descriptor is not None:
                # A child that has just been forked may still have the file open.
                with contextlib.suppress(OSError):
                    _set_lock(self._descriptor, False)
                self._close()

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

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        del _held[self._path]
        assert descriptor is not None
        with contextlib.suppress(OSError):
            os.close(descriptor)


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
        _set_lock(descriptor, True)  # Closing the file lets go again.
    else:
        os.lockf(descriptor, os.F_TEST, 0)


def _set_lock(descriptor: int, locked: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)
    elif sys.platform == "linux":
        import fcntl

        # Unlike `flock`, this holds across the machines of any cluster file system with locks.
        whole_file = struct.pack("h30x", fcntl.F_WRLCK if locked else fcntl.F_UNLCK)
        fcntl.fcntl(descriptor, _F_OFD_SETLK, whole_file)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)


def _leave_to_the_parent() -> None:
    """A child that outlived a killed trainer would otherwise keep its run locked."""
    for lock in list(_held.values()):
        lock._close()
    _one_thread.release()


at_fork(_leave_to_the_parent, before=_one_thread.acquire, after_in_parent=_one_thread.release)
