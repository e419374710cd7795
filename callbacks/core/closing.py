"""Ending several things in order, whichever of them fail."""

from __future__ import annotations

from typing import Callable

from .messages import logger


def close_all(
    error: BaseException | None, *closers: Callable[[BaseException | None], object]
) -> None:
    """Call each closer with the first exception so far, or with None.

    If `error` is None and a closer raises, that exception is raised after the last closer.
    Any later exception is only logged, so that the user sees the first cause.
    """
    first = error
    for close in closers:
        try:
            close(first)
        except BaseException as raised:
            if first is None:
                first = raised
            elif not isinstance(raised, (Exception, SystemExit)):  # A second Ctrl-C.
                raise
            elif repr(raised) != repr(first):
                logger.warning("fitrig: while cleaning up after an error: %r", raised)
    if first is not None and first is not error:
        raise first
