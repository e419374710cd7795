"""The calls to `fit` and `evaluate` that are open in this process, and ending those that failed."""

from __future__ import annotations

import atexit
import contextlib
import sys
from typing import Any, Iterator, Protocol

from ..core.process import at_fork


class OpenLoop(Protocol):
    """What this module needs of a `Loop`."""

    model: Any
    call: Any
    state: Any
    watch: Any

    def abort(self, error: BaseException) -> None: ...


_open: list[OpenLoop] = []
_opened = 0


def progress() -> tuple[int, int]:
    """Return something that changes whenever a call opens, or has one of Keras's hooks."""
    return _opened, sum(loop.watch.hooks_called for loop in list(_open))


def add(loop: OpenLoop) -> None:
    global _opened
    _opened += 1
    _open.append(loop)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and end_abandoned not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", end_abandoned)


def discard(loop: OpenLoop) -> None:
    if loop in _open:
        _open.remove(loop)


def of_model(model: Any) -> list[Any]:
    return [loop for loop in _open if loop.model is model]


@contextlib.contextmanager
def aborting_on_error(model: Any) -> Iterator[None]:
    """End the model's loops, wherever in `fit` an error is raised."""
    try:
        yield
    except BaseException as error:
        for loop in of_model(model):
            loop.abort(error)
        raise


def end_abandoned(*_: object) -> None:
    """End the loops whose call is over. Keras's own loop can raise, outside any hook or step."""
    for loop in list(_open):
        if loop.call.has_returned:
            loop.abort(RuntimeError("The call ended with an exception."))


def _leave_to_the_parent() -> None:
    """Forget the open loops, in a forked child.

    A forked child must not write the parent's waiting rows, or close its run, as it exits.
    """
    while _open:
        _open.pop().state.is_open = False


atexit.register(end_abandoned)
at_fork(_leave_to_the_parent)
