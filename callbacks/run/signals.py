"""Noting a stop signal, so that the run can save before it stops."""

from __future__ import annotations

import signal

from ..backends import device
from ..core.signals import StopHandler, error_for
from ..loop.loop import Loop
from ..loop.open_loops import end_abandoned
from ..storage.run_directory import RunDirectory
from .waiting import StopWhileWaiting


class StopSignals:
    """Handles SIGTERM, SIGHUP, SIGUSR1 and Ctrl-C while a call to `fit` lasts.

    A second Ctrl-C does not wait for the save, and any other second signal ends the process within
    seconds.

    Attributes:
        received: The signal that this process has got.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.received: int | None = None
        self._directory = directory
        self._handler = StopHandler(self._handle)
        self._while_waiting: StopWhileWaiting | None = None

    def install(self, loop: Loop, while_waiting: StopWhileWaiting) -> None:
        self.received, self._call = None, loop.call
        self._while_waiting = self._handler.meanwhile = while_waiting
        self._directory.is_stopping = lambda: self.received is not None
        self._handler.shared = device.own_signals()
        self._handler.install()

    def take_over(self) -> None:
        """The training thread is about to stop the run, so no other thread has to."""
        if self._while_waiting is not None:
            self._while_waiting.is_needless.set()

    def raise_if_received(self, error: BaseException | None) -> None:
        """Raise for a signal that came as the run was ending, so that it does not look finished."""
        self.take_over()
        if error is None and self.received is not None:
            raise error_for(self.received)

    def remove(self, error: BaseException | None) -> None:
        self._handler.remove()
        self._directory.is_stopping = lambda: False
        self.raise_if_received(error)

    def _handle(self, number: int) -> None:
        if self._call.has_returned:
            end_abandoned()
            self._handler.remove()
            self._handler.pass_on(number)
        elif self.received is None:
            self.received = number
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
