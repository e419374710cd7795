"""Ending a wait for W&B's client, which tries a dead server again for days.

The client has no call for that. Its service is a child process, so the watchdog ends that process.
The watchdog's thread is started early, since no thread can be started as Python exits.
"""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
from typing import Callable

import psutil

from ..core.messages import logger
from ..core.process import at_fork

_waits: list[queue.SimpleQueue[Wait]] = []  # There is one while the thread runs.


class Wait:
    """A call to the client that is under way, from the making of this object to `end`.

    Args:
        is_over: Is asked again and again, on the watchdog's thread, whether to give the call up.
        message: The warning for that case.
    """

    def __init__(self, is_over: Callable[[], bool], message: str) -> None:
        self.is_given_up = False
        self._is_over, self._message, self._has_ended = is_over, message, threading.Event()
        for waits in _waits:
            waits.put(self)

    def end(self) -> None:
        self._has_ended.set()
        if self.is_given_up:  # The next run needs a new service.
            with contextlib.suppress(Exception):
                sys.modules["wandb"].teardown()

    def watch(self) -> None:
        while not self._has_ended.wait(0.1):
            if self._is_over() and not self._has_ended.is_set():
                self.is_given_up = True
                logger.warning("fitrig: %s", self._message)
                _end_the_service()
                return


def start() -> None:
    if not _waits:
        waits: queue.SimpleQueue[Wait] = queue.SimpleQueue()
        threading.Thread(
            target=_watch, args=(waits,), name="fitrig-wandb-watch", daemon=True
        ).start()
        _waits.append(waits)


def _watch(waits: queue.SimpleQueue[Wait]) -> None:
    while True:
        waits.get().watch()


def _end_the_service() -> None:
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("wandb-core") or "wandb service" in " ".join(
                child.cmdline()
            ):
                child.kill()


at_fork(_waits.clear)
