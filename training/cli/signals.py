"""Stop signals outside training, where there is nothing to save."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...callbacks.core.stop_signals import StopHandler, error_for


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Raise on a stop signal, so that the run records it. Training has handlers of its own."""
    received = []

    def stop(number: int) -> None:
        received.append(number)
        raise error_for(number)

    try:
        with StopHandler(stop):
            yield
    finally:
        # An import or a finalizer that the signal broke into may have lost or replaced the error.
        if received:
            raise SystemExit(128 + received[0])
