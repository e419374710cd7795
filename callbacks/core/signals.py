"""The signals that ask this process to stop.

Python runs a handler only on the main thread, and only when that thread next runs Python code. A
thread that hangs inside a graph or a library never does. So another thread hears the signals too,
and ends the process if a second one comes.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import select
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any, Callable

from .output import BlockedOutput
from .process import at_fork

# Slurm can send SIGUSR1 as a warning, some time before the end. SIGHUP is a terminal that closes.
STOP_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
    if hasattr(signal, name)
)
# A shell, `timeout` and torchrun pass on a signal that the process has already got with its group.
_SECONDS_OF_ECHOES = 1.0
# After a second signal, for a save that is nearly done.
_SECONDS_OF_GRACE = 3.0
# After its warning, a scheduler sends SIGTERM, and by default SIGKILL 30 s later.
_SECONDS_OF_GRACE_AFTER_A_WARNING = 25.0
_SECONDS_BETWEEN_LOOKS = 0.2

_installed: list[StopHandler] = []
_listeners: list[_Listener] = []  # There is one while any handler is installed.
_blocked_before_fork = threading.local()


class StopHandler:
    """Handles the stop signals from `install` to `remove`, or inside a `with` block.

    Python allows handlers only on the main thread, so elsewhere none is installed. A forked child
    gets the earlier handlers back: a data loader ends its workers with SIGTERM, and would wait for
    ever if they took it as a request to save. SIGHUP stays ignored if it is, as under `nohup`.

    Args:
        handle: Is called on the main thread with each signal's number.
        meanwhile: Is called with the first signal's number, on a thread of its own. That happens
            even while the main thread hangs.

    Attributes:
        shared: Signals whose handler in C, of which Python does not know, is still to get them.
    """

    def __init__(
        self, handle: Callable[[int], None], meanwhile: Callable[[int], None] | None = None
    ) -> None:
        self.shared: tuple[int, ...] = ()
        self.meanwhile = meanwhile
        self._handle = handle
        self._earlier: dict[int, Any] = {}
        self._in_c: dict[int, int] = {}

    def install(self) -> None:
        if not _is_main_thread():
            return
        if not _listeners and sys.platform != "win32":
            _listeners.append(_Listener())
        _installed.append(self)
        for number in STOP_SIGNALS:
            earlier = signal.getsignal(number)
            is_under_nohup = earlier == signal.SIG_IGN and signal.Signals(number).name == "SIGHUP"
            # A handler that C code has installed cannot be put back.
            if earlier is not None and earlier is not self and not is_under_nohup:
                self._earlier[number] = earlier
                self._note_handler_in_c(number)
                signal.signal(number, self)

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
        if not _is_main_thread():
            return
        for number, earlier in self._earlier.items():
            in_c = self._in_c.get(number)
            if signal.getsignal(number) is self:
                signal.signal(number, earlier)
                if in_c is not None:
                    _set_handler(number, in_c)
        while _listeners and not _installed:
            _listeners.pop().close()

    def forget_handlers_in_c(self) -> None:
        """Restore the default for the handlers in C, which would keep a child from ending."""
        self._in_c.clear()

    def pass_on(self, number: int, frame: FrameType | None = None) -> None:
        """Do with a signal what would have been done without this handler."""
        earlier = self._earlier[number]
        if callable(earlier):
            earlier(number, frame)
        elif earlier == signal.SIG_DFL:
            signal.signal(number, earlier)
            signal.raise_signal(number)

    def _note_handler_in_c(self, number: int) -> None:
        self._in_c.pop(number, None)
        if number in self.shared and self._earlier[number] == signal.SIG_DFL:
            address = _get_handler(number)
            if address not in (None, signal.SIG_IGN):
                self._in_c[number] = address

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


def error_for(number: int) -> BaseException:
    """Return the exception with which a run ends on a signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def wake_the_main_thread(action: Callable[[], None] | None = None) -> None:
    """Interrupt the main thread's system call, and have that thread call a function."""
    for listener in _listeners[:1]:
        listener.wake_the_main_thread(action)


def _may_end_the_process(number: int) -> bool:
    """Return False for Ctrl-C in a notebook or a shell, which must not cost the user all else."""
    has_ipython = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)() is not None
    return number != signal.SIGINT or not (
        has_ipython or sys.flags.interactive or hasattr(sys, "ps1")
    )


def end_the_process(number: int) -> None:
    """Exit at once, with the code of a signal, whatever the other threads are doing."""
    os._exit(128 + number)


class _Listener:
    """The thread that hears of each signal through Python's wakeup pipe."""

    def __init__(self) -> None:
        self._action: Callable[[], None] | None = None
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        self._is_closed = False
        self._earlier_pipe = signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)
        # Nothing else in a trainer has a use for SIGURG, and by default it is ignored.
        self._earlier_handler = signal.signal(signal.SIGURG, self._act)
        threading.Thread(target=self._listen, name="fitrig-signals", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        later = signal.set_wakeup_fd(self._earlier_pipe)
        if later != self._writing:  # An event loop has taken the pipe's place, and keeps it.
            signal.set_wakeup_fd(later)
        signal.signal(signal.SIGURG, self._earlier_handler or signal.SIG_DFL)
        os.close(self._writing)

    def wake_the_main_thread(self, action: Callable[[], None] | None) -> None:
        self._action = action or self._action
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def _act(self, *_: object) -> None:
        action, self._action = self._action, None
        if action is not None:
            action()

    def _listen(self) -> None:
        first_at, deadline, last, output = math.inf, math.inf, 0, BlockedOutput()
        while not self._is_closed:
            for number in self._heard(None if first_at == math.inf else _SECONDS_BETWEEN_LOOKS):
                now, meanwhile = time.monotonic(), _meanwhile_of(number)
                if meanwhile is None:
                    continue
                if first_at == math.inf:
                    first_at = now
                    is_warning = number == signal.SIGUSR1
                    grace = _SECONDS_OF_GRACE_AFTER_A_WARNING if is_warning else _SECONDS_OF_GRACE
                    threading.Thread(target=meanwhile, args=(number,), daemon=True).start()
                elif now - first_at > _SECONDS_OF_ECHOES and _may_end_the_process(number):
                    deadline, last = min(deadline, now + grace), number
                    grace = _SECONDS_OF_GRACE
            if first_at < math.inf and not self._is_closed:
                if time.monotonic() > deadline:
                    end_the_process(last)
                if output.discard_if_blocked():
                    self.wake_the_main_thread(None)
        os.close(self._reading)

    def _heard(self, timeout: float | None) -> bytes:
        """Return the numbers of the signals that come, and pass them on to any event loop."""
        pipe = select.poll()
        pipe.register(self._reading, select.POLLIN)
        numbers = os.read(self._reading, 64) if pipe.poll(timeout and 1000 * timeout) else b""
        if numbers and self._earlier_pipe != -1:
            with contextlib.suppress(OSError):
                os.write(self._earlier_pipe, numbers)
        return numbers


def _meanwhile_of(number: int) -> Callable[[int], None] | None:
    """Return what is to be done beside a signal's handler, or None if the signal is not ours."""
    handler = signal.getsignal(number)
    if isinstance(handler, StopHandler) and handler in _installed:
        return handler.meanwhile or (lambda number: None)
    return None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _get_handler(number: int) -> Any:
    """Return the address of a signal's handler in C; None for the default."""
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(
        number
    )


def _set_handler(number: int, address: int) -> None:
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    kind(("PyOS_setsig", ctypes.pythonapi))(number, address)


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
