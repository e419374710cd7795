"""Stop signals outside training, where there is nothing to save."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from ...callbacks.core.stop_signals import STOP_SIGNALS, error_for


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Raise on a stop signal, so that the run records it. Training has handlers of its own."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise error_for(number)

    earlier = {number: signal.signal(number, stop) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        # An import or a finalizer that the signal broke into may have lost or replaced the error.
        if received:
            raise SystemExit(128 + received[0])
