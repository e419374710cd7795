"""File locks that end with their process, and the claim that makes one a run's only trainer."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Callable, Iterator

from ..core.errors import BadInputError
from ..core.process import at_fork
from .files import read_if_present

_one_thread = threading.RLock()

_BUSY = (errno.EACCES, errno.EAGAIN)
_SECONDS_BETWEEN_TRIES = 0.005
_F_OFD_SETLK = 37  # Python 3.8 has no name for it.


# The locks of this process. Its threads must take turns also on a file system without locks.
_held: dict[Path, FileLock] = {}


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
        """Return whether any process holds the lock, without taking it; None if that is unknown."""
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
def taking_turns(path: Path, meanwhile: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait until no other thread or process is inside a block for this file.

    `meanwhile` is called again and again during the wait, and may end it with an exception.
    """
    path.parent.mkdir(exist_ok=True)
    lock = FileLock(path)
    while not lock.acquire():
        meanwhile()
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
    """Close the inherited lock files, in a forked child.

    A child that outlived a killed trainer would otherwise keep its run locked.
    """
    for lock in list(_held.values()):
        lock._close()
    _one_thread.release()


at_fork(_leave_to_the_parent, before=_one_thread.acquire, after_in_parent=_one_thread.release)


class Claim:
    """A lock, which keeps a second trainer out, and a file that names the present one.

    The lock alone does not do. It stays with a folder that is deleted or moved away, and some file
    systems have none. There the later trainer wins, and the earlier one stops at its next write.

    Args:
        folder: Where the two files are kept.
        name: What messages call the run.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._lock_file, self._token_file = folder / "lock", folder / "trainer"
        self.lock = FileLock(self._lock_file)
        self._token: bytes | None = None
        self._process = os.getpid()

    @property
    def is_taken(self) -> bool:
        return self._token is not None

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the process that took the claim."""
        return self.is_taken and self._process != os.getpid()

    @property
    def has_been_taken(self) -> bool:
        """Whether any trainer has ever taken the claim."""
        return self._lock_file.exists()

    def take(self) -> None:
        token = uuid.uuid4().hex.encode()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self.lock.acquire():
                raise BadInputError(f"{self._name} is in use by a run that is still going.")
            self._token_file.write_bytes(token)
        except OSError as error:
            self.lock.release()
            raise BadInputError(
                f"Cannot write to the run directory {self._name}: {error.strerror}."
            ) from error
        self._token, self._process = token, os.getpid()

    def check(self) -> None:
        """Raise if the claim was taken, and is no longer this process's."""
        if self.is_inherited:
            raise OSError(f"{self._name} belongs to the process from which this one was forked.")
        if self.is_taken and read_if_present(self._token_file) != self._token:
            raise OSError(
                f"{self._name} has been deleted, moved or taken over by another trainer, so this "
                "one has stopped writing to it."
            )

    def give_up(self) -> None:
        """Release the claim.

        A claim that has been lost stays so, and nothing more is written under it.
        """
        with contextlib.suppress(OSError):
            self.check()
            was_taken, self._token = self.is_taken, None
            if was_taken:
                self._token_file.unlink()
        self.lock.release()
