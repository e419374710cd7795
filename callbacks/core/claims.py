"""Being a run's only trainer."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path

from .errors import BadInputError
from .files import read_if_present
from .locks import FileLock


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
        """Whether this process was forked from the one that took it."""
        return self.is_taken and self._process != os.getpid()

    @property
    def has_been_taken(self) -> bool:
        """Whether any trainer has ever taken it."""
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
        """A claim that has been lost stays so, and nothing more is written under it."""
        with contextlib.suppress(OSError):
            self.check()
            was_taken, self._token = self.is_taken, None
            if was_taken:
                self._token_file.unlink()
        self.lock.release()
