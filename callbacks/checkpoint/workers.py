"""Taking part in a job of JAX's or PyTorch's processes, and leaving one that has lost a worker."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import os
import sys
import threading
import time

from ..backends.clusters import why_alone
from ..base import Callback
from ..compat.version import BACKEND
from ..core.cluster import ALONE
from ..core.messages import logger
from ..storage.run_directory import RunDirectory

_SECONDS_BETWEEN_LOOKS = 0.5
# For closing the run, and for the exit hooks of W&B and others.
_SECONDS_TO_EXIT = 10.0


class WorkersCallback(Callback):
    """Meets the other workers as `fit` begins and ends, and ends this one if training hangs.

    A thread that waits inside a collective cannot be woken. So after `timeout_seconds` without a
    hook, another thread marks the run as failed and ends the process, with exit code 1.

    It must stand first in fitrig's list.
    """

    def __init__(self, directory: RunDirectory, timeout_seconds: float) -> None:
        super().__init__()
        self._directory = directory
        self._timeout_seconds = timeout_seconds

    def begin(self) -> None:
        session = self.session
        if not session.training:
            return
        if not session.cluster.has_own_state:  # TensorFlow's workers are its strategy's to watch.
            if reason := why_alone():
                session.notices.warn("alone", reason)
            return
        session.cluster.timeout_seconds = self._timeout_seconds
        if not session.cluster.all_take_part():
            session.cluster = ALONE
            session.notices.warn(
                "alone",
                "not every worker has fitrig's callbacks, so the rows hold only this one's "
                "samples, and a resume is not exact. Give the list to every worker.",
            )
            return
        has_ended = threading.Event()
        session.at_close(lambda error: self._leave(error, has_ended))
        if session.watch is not None:
            look_out = functools.partial(self._look_out, has_ended)
            threading.Thread(target=look_out, name="fitrig-watchdog", daemon=True).start()

    def _leave(self, error: BaseException | None, has_ended: threading.Event) -> None:
        cluster = self.session.cluster
        try:
            if self.session.has_finished or error is cluster.agreed_error:
                # A launcher ends all workers once one exits. By now the chief has closed the run.
                cluster.sum([0])
                atexit.unregister(_exit_soon)
            elif BACKEND == "jax":
                # At its exit, JAX would wait for the others, who are waiting for this one's step.
                atexit.register(_exit_soon)
        finally:
            has_ended.set()

    def _look_out(self, has_ended: threading.Event) -> None:
        session, seen, seen_at = self.session, None, time.monotonic()
        assert session.watch is not None
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS) and not session.call.has_returned:
            if session.watch.hooks_called != seen:
                seen, seen_at = session.watch.hooks_called, time.monotonic()
            elif time.monotonic() - seen_at > self._timeout_seconds:
                self._give_up()

    def _give_up(self) -> None:
        _exit_soon()
        cluster = self.session.cluster
        error = cluster.lost(f"has not answered for {self._timeout_seconds:g} s, or this one hangs")
        logger.error("fitrig: %s If that is usual, raise worker_timeout_seconds.", error)
        if cluster.is_chief:
            with contextlib.suppress(OSError, ValueError):
                self._directory.close(error)
        sys.stdout.flush()
        os._exit(1)


def _exit_soon() -> None:
    """Have the process exit with 1 in a few seconds, whatever its threads are then doing."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(_SECONDS_TO_EXIT, file=nowhere, exit=True)
