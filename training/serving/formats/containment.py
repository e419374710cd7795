"""Undoing what OpenVINO leaves behind in a process that may go on to train."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import sys
from collections.abc import Iterator

_STACK_T_BYTES = 64  # More than it takes anywhere.


@contextlib.contextmanager
def logging_put_back() -> Iterator[None]:
    """A conversion that fails leaves the root logger silent, and so all later warnings."""
    root = logging.getLogger()
    level, filters, handlers = root.level, root.filters[:], root.handlers[:]
    try:
        yield
    finally:
        root.setLevel(level)
        root.filters, root.handlers = filters, handlers


@contextlib.contextmanager
def signal_stack_put_back() -> Iterator[None]:
    """Each `Core` gives the thread a stack for signals and, when it is freed, the one before.

    That one may be a freed `Core`'s. The next Ctrl-C or SIGTERM is then a segmentation fault.
    """
    if sys.platform != "linux":
        yield
        return
    sigaltstack, before = ctypes.CDLL(None).sigaltstack, ctypes.create_string_buffer(_STACK_T_BYTES)
    sigaltstack(None, before)
    try:
        yield
    finally:
        sigaltstack(before, None)
