"""The process's open sessions, and ending those whose call has failed."""

from __future__ import annotations

import atexit
import contextlib
import sys
from typing import Any, Iterator, Protocol

from ..core.process import at_fork


class Session(Protocol):
    """What this module needs of a session."""

    model: Any
    call: Any
    is_open: bool

    def abort(self, error: BaseException) -> None: ...


_open: list[Session] = []


def add(session: Session) -> None:
    _open.append(session)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and end_abandoned not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", end_abandoned)


def discard(session: Session) -> None:
    if session in _open:
        _open.remove(session)


def of_model(model: Any) -> list[Any]:
    return [session for session in _open if session.model is model]


@contextlib.contextmanager
def aborting_on_error(model: Any) -> Iterator[None]:
    """End the model's sessions, wherever in `fit` an error is raised."""
    try:
        yield
    except BaseException as error:
        for session in of_model(model):
            session.abort(error)
        raise


def end_abandoned(*_: object) -> None:
    """End the sessions whose call is over. Keras's own loop can raise, outside any hook or step."""
    for session in list(_open):
        if session.call.has_returned:
            session.abort(RuntimeError("The call ended with an exception."))


def _leave_to_the_parent() -> None:
    """Forget the open sessions, in a forked child.

    A forked child must not write the parent's waiting rows, or close its run, as it exits.
    """
    while _open:
        _open.pop().is_open = False


atexit.register(end_abandoned)
at_fork(_leave_to_the_parent)
