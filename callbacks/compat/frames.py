"""The call to `fit` or `evaluate` itself, as a frame on Python's stack."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any, Iterator

# The Poplar SDK runs loops of its own in their place.
_NAMES = ("fit", "evaluate", "_fit_delegate", "_evaluate_delegate")


class CallFrame:
    """The nearest such call around the code that makes this object, if there is one."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        callers = stack_of(sys._getframe())
        self._frame = next((f for f in callers if f.f_code.co_name in _NAMES), None)

    @property
    def is_found(self) -> bool:
        """Whether there is such a call, and not only hooks that are called by hand."""
        return self._frame is not None

    @property
    def has_returned(self) -> bool:
        stack = stack_of(sys._current_frames().get(self.thread))
        return self._frame is not None and not any(frame is self._frame for frame in stack)

    @property
    def variables(self) -> dict[str, Any]:
        """Its arguments and variables, most of which Keras does not pass on to callbacks."""
        return {} if self._frame is None else dict(self._frame.f_locals)

    def release(self) -> None:
        """Let go of the frame, and so of the data that it holds."""
        self._frame = None


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back
