"""This process: its cores, its forked children, and the signals that ask it to stop."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from types import FrameType
from typing import Any, Callable, Iterator

# Slurm and other schedulers can send SIGUSR1 as a warning, some time before the end.
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
)
_blocked_before_fork = threading.local()


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def at_fork(in_child: Callable[[], object], **in_parent: Callable[[], object]) -> None:
    """Call a function in each forked child. `in_parent` is passed to `os.register_at_fork`."""
    if hasattr(os, "register_at_fork"):  # Windows does not fork.
        os.register_at_fork(after_in_child=in_child, **in_parent)


def handed_out(items: list[Any]) -> Iterator[Any]:
    """Yield the items and empty the list, so that each one's memory is freed once it is used."""
    items.reverse()
    while items:
        yield items.pop()


_installed: list[StopHandler] = []


class StopHandler:
    """Handles the stop signals from `install` to `remove`, or inside a `with` block.

    Python allows handlers only on the main thread, so elsewhere none is installed. A forked child
    gets the earlier handlers back: a data loader ends its workers with SIGTERM, and would wait for
    ever if they took it as a request to save.

    Attributes:
        shared: Signals whose handler in C, of which Python does not know, is still to get them.
    """

    def __init__(self, handle: Callable[[int], None]) -> None:
        self.shared: tuple[int, ...] = ()
        self._handle = handle
        self._earlier: dict[int, Any] = {}
        self._in_c: dict[int, int] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            _installed.append(self)
            for number in STOP_SIGNALS:
                earlier = signal.getsignal(number)
                # A handler that C code has installed cannot be put back.
                if earlier is not None and earlier is not self:
                    self._earlier[number] = earlier
                    self._note_handler_in_c(number)
                    signal.signal(number, self)

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
        if threading.current_thread() is threading.main_thread():
            for number, earlier in self._earlier.items():
                in_c = self._in_c.get(number)
                if signal.getsignal(number) is self:
                    signal.signal(number, earlier)
                    if in_c is not None:
                        _set_handler(number, in_c)

    def forget_handlers_in_c(self) -> None:
        """Leave the default in their place. They only take note, and a child must end."""
        self._in_c.clear()

    def _note_handler_in_c(self, number: int) -> None:
        self._in_c.pop(number, None)
        if number in self.shared and self._earlier[number] == signal.SIG_DFL:
            address = _get_handler(number)
            if address not in (None, signal.SIG_IGN):
                self._in_c[number] = address

    def pass_on(self, number: int, frame: FrameType | None = None) -> None:
        """Do with a signal what would have been done without this handler."""
        earlier = self._earlier[number]
        if callable(earlier):
            earlier(number, frame)
        elif earlier == signal.SIG_DFL:
            signal.signal(number, earlier)
            signal.raise_signal(number)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self in _installed:
            if number in self._in_c:
                ctypes.CFUNCTYPE(None, ctypes.c_int)(self._in_c[number])(number)
            self._handle(number)
        else:  # A handler that was installed later may call the one that it has replaced.
            self.pass_on(number, frame)

    def __enter__(self) -> None:
        self.install()

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _get_handler(number: int) -> Any:
    """Return the address of a signal's handler in C; None for the default."""
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(
        number
    )


def _set_handler(number: int, address: int) -> None:
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    kind(("PyOS_setsig", ctypes.pythonapi))(number, address)


def error_for(number: int) -> BaseException:
    """Return the exception with which a run ends on a signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _block() -> None:
    # A signal that reached the child before its handlers are put back would be lost.
    _blocked_before_fork.signals = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _blocked_before_fork.signals)


def _remove_all() -> None:
    while _installed:
        _installed[-1].forget_handlers_in_c()
        _installed[-1].remove()
    _unblock()


at_fork(_remove_all, before=_block, after_in_parent=_unblock)
