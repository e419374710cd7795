"""Turning what ends a command, an error or a signal, into its message and its exit code."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import NoReturn

from ...callbacks import DivergedError
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.signals import StopHandler, error_for

FAILED, BAD_INPUT, DIVERGED = 1, 2, 3


@contextlib.contextmanager
def exiting() -> Iterator[None]:
    try:
        with exiting_on_signals():
            yield
    except BadInputError as error:
        _exit(error, BAD_INPUT)
    except DivergedError as error:
        _exit(error, DIVERGED)
    except OSError as error:  # Such as a full disk, of which a traceback says no more.
        _exit(error, FAILED)


def _exit(error: Exception, code: int) -> NoReturn:
    print(f"fitrig: {error}", file=sys.stderr)
    sys.exit(code)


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
