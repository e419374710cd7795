"""Keeping a terminal, a pipe or a log file that takes no more output from ending a run."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import sys
import time
from typing import Any, Callable, Iterator

_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)
_SECONDS_UNTIL_BLOCKED = 1.0


@contextlib.contextmanager
def tolerating_lost_output() -> Iterator[None]:
    """Inside the block, what cannot be written to standard output or error is dropped.

    That holds for every writer, such as Keras's progress bar or a user's `print`, since it is the
    streams' own lowest layer that is changed. Once a pipe's reader or a terminal has gone, the
    stream stays pointed at nothing, so that the rest of the script is spared too.
    """
    with contextlib.ExitStack() as undo:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if stream is None or getattr(stream, "closed", False):
                undo.callback(setattr, sys, name, stream)
                setattr(sys, name, undo.enter_context(open(os.devnull, "w")))
        streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        for layer in {id(layer): layer for layer in map(_lowest_layer, streams)}.values():
            if hasattr(layer, "__dict__") and hasattr(layer, "write"):
                undo.enter_context(_dropping_failed_writes(layer))
        yield


class BlockedOutput:
    """Finds a pipe or a terminal that nobody reads any more, on which a write waits for ever."""

    def __init__(self) -> None:
        self._had_room_at: dict[int, float] = {}

    def discard_if_blocked(self) -> bool:
        """Point at nothing each stream that has been full for a second. Return whether any was."""
        now, was_any = time.monotonic(), False
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):
                if select.select([], [descriptor], [], 0)[1]:
                    self._had_room_at[descriptor] = now
                elif now - self._had_room_at.setdefault(descriptor, now) > _SECONDS_UNTIL_BLOCKED:
                    _point_at_nothing(descriptor)
                    was_any = True
        return was_any


def _lowest_layer(stream: Any) -> Any:
    buffer = getattr(stream, "buffer", stream)
    return getattr(buffer, "raw", buffer)


@contextlib.contextmanager
def _dropping_failed_writes(layer: Any) -> Iterator[None]:
    write: Callable[[Any], int | None] = layer.write
    earlier = vars(layer).get("write")

    def tolerant_write(content: Any) -> int:
        try:
            written = write(content)
        except OSError as error:
            if error.errno in _GONE:
                with contextlib.suppress(AttributeError, OSError):
                    _point_at_nothing(layer.fileno())
            written = None
        return len(content) if written is None else written  # None is a full, non-blocking pipe.

    vars(layer)["write"] = tolerant_write
    try:
        yield
    finally:
        if vars(layer).get("write") is tolerant_write:  # Else W&B has wrapped it since.
            vars(layer).pop("write") if earlier is None else vars(layer).update(write=earlier)


def _point_at_nothing(descriptor: int) -> None:
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), descriptor)
