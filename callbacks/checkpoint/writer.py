"""One write at a time, behind training's back."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Callable

# Training comes first, but on a busy core a write still gets a tenth of the time.
_NICENESS = 10


class BackgroundWriter:
    """Runs a job on a thread. The job's error is raised on the thread that next asks after it."""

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
