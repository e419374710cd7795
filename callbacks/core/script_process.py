"""The process of a script that trains a run, which may call `fit` again after a call has ended."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from typing import Any, Mapping

import psutil

# A script that has done no work for this long is taken to be waiting, as a notebook does.
IDLE_SECONDS = 30.0
_BUSY_SHARE_OF_A_CORE = 0.1


def this_process() -> dict[str, Any]:
    """Return the `process` of summary.json."""
    process = psutil.Process()
    return {
        "host": socket.gethostname(),
        "pid": process.pid,
        "created": process.create_time(),
        "thread": threading.get_ident(),
    }


def is_running(described: Mapping[str, Any]) -> bool:
    """Return whether a process that `this_process` has described is on this host, and alive."""
    return _find(described) is not None


def _find(described: Mapping[str, Any]) -> Any:
    with contextlib.suppress(psutil.Error):
        if described.get("host") == socket.gethostname():
            found = psutil.Process(described["pid"])
            is_the_same = abs(found.create_time() - described["created"]) < 2
            return found if is_the_same and found.status() != psutil.STATUS_ZOMBIE else None
    return None


class ScriptWatch:
    """Tells whether a script whose call to `fit` has ended may yet make another call.

    Args:
        described: What `this_process` returned in that script, or None.
    """

    def __init__(self, described: Mapping[str, Any] | None) -> None:
        own, self._process = this_process(), described and _find(described)
        self._may_go_on = bool(described) and described != own  # Else the script itself asks.
        if described and described.get("host") == own["host"]:
            self._may_go_on &= self._process is not None
        self._since, self._seconds_worked = time.monotonic(), self._work() or 0.0

    def may_go_on(self) -> bool:
        """Return False once the process has ended or is idle. On another host it counts as idle."""
        worked, now = self._work(), time.monotonic()
        if worked is None or not self._may_go_on:
            return False
        if worked - self._seconds_worked > _BUSY_SHARE_OF_A_CORE * IDLE_SECONDS:
            self._since, self._seconds_worked = now, worked
        return now - self._since < IDLE_SECONDS

    def _work(self) -> float | None:
        """Return the processor's time that the script has used, or None if it has ended."""
        if not self._process:
            return 0.0
        with contextlib.suppress(psutil.Error):
            if self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE:
                return float(sum(self._process.cpu_times()[:4]))
        return None
