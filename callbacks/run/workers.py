"""What a run's workers agree on, and leaving a job that has lost a worker."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import sys
import threading
import time
from typing import Callable

from ..backends.clusters import why_alone
from ..compat.version import BACKEND
from ..core.cluster import ALONE
from ..core.messages import logger
from ..core.schedule import Due
from ..core.signals import STOP_SIGNALS
from ..loop.loop import Loop
from ..storage.run_directory import RunDirectory

_SECONDS_BETWEEN_LOOKS = 0.5
# For closing the run, and for the exit hooks of W&B and others.
_SECONDS_TO_EXIT = 10.0


class Workers:
    """Makes all workers stop, save or fail at the same step, and ends this one if training hangs.

    A thread that waits inside a collective cannot be woken. So after `timeout_seconds` without a
    hook, another thread marks the run as failed and ends the process, with exit code 1.
    """

    def __init__(self, directory: RunDirectory, timeout_seconds: float) -> None:
        self._directory = directory
        self._timeout_seconds = timeout_seconds
        self._has_left: threading.Event | None = None

    def join(self, loop: Loop) -> None:
        """Wait for JAX's or PyTorch's other workers. A strategy watches TensorFlow's workers."""
        self._loop, cluster = loop, loop.state.cluster
        if not cluster.has_own_state:
            if reason := why_alone():
                loop.notices.warn("alone", reason)
            return
        cluster.timeout_seconds = self._timeout_seconds
        if not cluster.all_take_part():
            loop.state.cluster = ALONE
            loop.notices.warn(
                "alone",
                "not every worker has fitrig's callbacks, so the rows hold only this one's "
                "samples, and a resume is not exact. Give the list to every worker.",
            )
            return
        self._has_left = threading.Event()
        if loop.watch.has_list:
            arguments = loop, self._has_left
            threading.Thread(
                None, self._look_out, "fitrig-watchdog", arguments, daemon=True
            ).start()

    def agree(
        self, due: Due, signal: int | None, check: Callable[[], None]
    ) -> tuple[Due, int | None]:
        """Return what is due and which signal stops the run, alike on all workers.

        A worker that stopped alone would leave the others waiting in their next step. So a signal,
        `stop_training` or an exception from `check` on any worker counts for all. What depends on
        a clock follows the chief: a period in seconds, and the length of the next execution.
        """
        cluster, model, pacer = self._loop.state.cluster, self._loop.model, self._loop.pacer
        failure = None
        try:
            check()
        except Exception as error:
            failure = error
        chiefs = [value * cluster.is_chief for value in (pacer.next_steps if pacer else 0, *due)]
        own = [failure is not None, bool(model.stop_training), *chiefs]
        own += [number == signal for number in STOP_SIGNALS]
        failed, stop, next_steps, *rest = cluster.sum(own).tolist()
        if failed:
            cluster.on_all(lambda: _raise(failure))
        model.stop_training = bool(stop)
        if pacer is not None:
            pacer.next_steps = int(next_steps)
        signals = (number for number, got in zip(STOP_SIGNALS, rest[len(due) :]) if got)
        return Due(*map(bool, rest[: len(due)])), next(signals, None)

    def leave(self, error: BaseException | None) -> None:
        has_left, self._has_left = self._has_left, None
        if has_left is None:
            return
        cluster = self._loop.state.cluster
        try:
            if self._loop.has_finished or error is cluster.agreed_error:
                # A launcher ends all workers once one exits. By now the chief has closed the run.
                cluster.sum([0])
                atexit.unregister(_exit_soon)
            elif BACKEND == "jax":
                # At its exit, JAX would wait for the others, who are waiting for this one's step.
                atexit.register(_exit_soon)
        finally:
            has_left.set()

    def _look_out(self, loop: Loop, has_left: threading.Event) -> None:
        seen, seen_at = None, time.monotonic()
        while not has_left.wait(_SECONDS_BETWEEN_LOOKS) and not loop.call.has_returned:
            if loop.watch.hooks_called != seen:
                seen, seen_at = loop.watch.hooks_called, time.monotonic()
            elif time.monotonic() - seen_at > self._timeout_seconds:
                self._give_up()

    def _give_up(self) -> None:
        _exit_soon()
        cluster = self._loop.state.cluster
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


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise error
