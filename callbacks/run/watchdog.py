"""Noticing that training has stopped moving: a stall, or a worker that does not answer."""

from __future__ import annotations

import contextlib
import faulthandler
import math
import os
import sys
import tempfile
import threading
import time
from typing import Callable

from ..core.errors import StalledError
from ..core.messages import logger
from ..dashboards import wandb_runs
from ..loop import open_loops
from ..loop.loop import Loop
from ..storage.files import write_text
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import unused_place
from .notifier import Notifier, wait_for_messages

_SECONDS_BETWEEN_LOOKS = 0.5
_LEAST_SECONDS, _TIMES_THE_LONGEST = 600.0, 10
_LEAST_SECONDS_TO_COMPILE = 1800.0
_SECONDS_TO_SAVE, _SECONDS_TO_CLOSE = 300.0, 30.0


class Silence:
    """How long training has shown no progress, and how long is usual for this run.

    Attributes:
        seconds: The present silence.
    """

    def __init__(self) -> None:
        self.seconds = self._longest = 0.0
        self._seen: object = None

    def look(self, progress: object, elapsed: float) -> None:
        """Take what differs after any progress, and the time since the last look."""
        if progress != self._seen:
            self._seen, self._longest = progress, max(self._longest, self.seconds)
            self.seconds = 0.0
        else:  # A process that was suspended, or a laptop that slept, has not stalled.
            self.seconds += min(elapsed, 4 * _SECONDS_BETWEEN_LOOKS)

    @property
    def unusual_seconds(self) -> float:
        """A silence far longer than any step, compilation or validation of the run has been."""
        return max(_LEAST_SECONDS, _TIMES_THE_LONGEST * self._longest)


class Watchdog:
    """A thread that reports a stall, and that ends the process at either of two timeouts.

    Progress is any hook of Keras's. A thread that hangs in a library or a collective cannot be
    woken, so the watchdog marks the run as failed and exits with 1.

    Args:
        directory: The run directory.
        timeout_seconds: After how long a stall ends the process; None for never.
        notifier: Sends word of a stall.
    """

    def __init__(
        self, directory: RunDirectory, timeout_seconds: float | None, notifier: Notifier
    ) -> None:
        self._directory, self._notifier = directory, notifier
        self._timeout_seconds = timeout_seconds or math.inf
        self._has_ended: threading.Event | None = None
        self._save: Callable[[], None] | None = None

    def start(self, loop: Loop) -> None:
        """Begin to watch for lost workers."""
        self._loop, self._save, self._has_ended = loop, None, threading.Event()
        if loop.watch.has_list:
            arguments = loop, self._has_ended
            threading.Thread(None, self._watch, "fitrig-watchdog", arguments, daemon=True).start()

    def expect_steps(self, save: Callable[[], None] | None) -> None:
        """Watch for stalls too, or with None no longer. `save` saves the last step, if it can."""
        self._save = save

    def stop(self, error: BaseException | None) -> None:
        has_ended, self._has_ended, self._save = self._has_ended, None, None
        if has_ended is not None:
            has_ended.set()

    def _watch(self, loop: Loop, has_ended: threading.Event) -> None:
        silence, looked_at, is_reported = Silence(), time.monotonic(), False
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS) and not loop.call.has_returned:
            before, looked_at = looked_at, time.monotonic()
            silence.look((open_loops.progress(), self._save), looked_at - before)
            cluster, seconds = loop.state.cluster, silence.seconds
            is_reported &= seconds > 0
            if cluster.has_own_state and seconds > cluster.timeout_seconds:
                fate = f"has not answered for {cluster.timeout_seconds:g} s, or this one hangs"
                self._report(
                    f"{cluster.lost(fate)} If that is usual, raise worker_timeout_seconds."
                )
                self._give_up(cluster.lost(fate))
            is_compiling = loop.train_meter.is_compiling or loop.test_meter.is_compiling
            if self._save is None or (is_compiling and seconds < _LEAST_SECONDS_TO_COMPILE):
                continue
            step = loop.progress.step + loop.train_meter.steps_held
            stall = f"No step has ended for {seconds:,.0f} s, since step {step:,}."
            if seconds > self._timeout_seconds:
                self._report(f"{stall} That is over stall_timeout_seconds, so the run ends.")
                _for_at_most(_SECONDS_TO_SAVE, self._save)
                self._give_up(StalledError(stall))
            if seconds > silence.unusual_seconds and not is_reported:
                is_reported = True
                self._report(f"{stall} The run seems to have stalled.")
                if cluster.is_chief:
                    self._notifier.send("stalled", stall)

    def _report(self, problem: str) -> None:
        """Write what is wrong, and every thread's stack, to the terminal and to the run."""
        directory, stacks, where = self._directory, _all_stacks(), ""

        def write() -> None:
            nonlocal where
            directory.check_ownership()
            path = unused_place(directory.bad_batches, f"stall_{self._loop.progress.step:08d}.txt")
            write_text(path, f"{problem}\n\n{stacks}")
            where = f" They are also in {directory.name}/{path.relative_to(directory.path)}."

        if self._loop.state.cluster.is_chief:
            _for_at_most(_SECONDS_BETWEEN_LOOKS * 4, write)  # The disk may be what hangs.
        text = "fitrig: %s Here are the threads' stacks.%s\n%s"
        _for_at_most(_SECONDS_BETWEEN_LOOKS * 4, lambda: logger.error(text, problem, where, stacks))

    def _give_up(self, error: OSError) -> None:
        def close() -> None:
            self._directory.close(error)
            wait_for_messages()
            wandb_runs.finish_own_run(error)

        exit_within(2 * _SECONDS_TO_CLOSE)
        if self._loop.state.cluster.is_chief:
            _for_at_most(_SECONDS_TO_CLOSE, close)
        _for_at_most(_SECONDS_BETWEEN_LOOKS, sys.stdout.flush)
        os._exit(1)


def exit_within(seconds: float) -> None:
    """Have the process exit with 1 after some time, whatever its threads are then doing."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)


def _for_at_most(seconds: float, work: Callable[[], object]) -> None:
    """Do something that may fail, or may hang on whatever has stalled the run."""

    def attempt() -> None:
        with contextlib.suppress(OSError, ValueError):
            work()

    thread = threading.Thread(target=attempt, name="fitrig-last-words", daemon=True)
    thread.start()
    thread.join(seconds)


def _all_stacks() -> str:
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file, all_threads=True)
        file.seek(0)
        text = file.read()
    for thread in threading.enumerate():
        text = text.replace(f"hread {thread.ident or 0:#018x}", f"hread {thread.name!r}")
    return text
