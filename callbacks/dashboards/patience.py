"""How long to wait for a dashboard: while its server answers, and after a stop only briefly."""

from __future__ import annotations

import time
import urllib.error
import urllib.request
from typing import Callable

_SECONDS_BEFORE_ASKING, _SECONDS_FOR_AN_ANSWER, _SECONDS_AFTER_A_STOP = 1.0, 1.5, 6.0


class Patience:
    """One wait.

    Args:
        is_reachable: Says whether the server answers.
        is_stopped: Says whether the process has been told to stop.
    """

    def __init__(self, is_reachable: Callable[[], bool], is_stopped: Callable[[], bool]) -> None:
        self._is_reachable, self._is_stopped = is_reachable, is_stopped
        self._asked_at = time.monotonic()
        self._stopped_at: float | None = None

    def has_run_out(self) -> bool:
        now = time.monotonic()
        if self._stopped_at is None and self._is_stopped():
            self._stopped_at = now
        if self._stopped_at is not None and now - self._stopped_at > _SECONDS_AFTER_A_STOP:
            return True
        if now - self._asked_at < _SECONDS_BEFORE_ASKING:
            return False
        is_reachable, self._asked_at = self._is_reachable(), time.monotonic()
        return not is_reachable


def answers(url: str, body: bytes | None = None) -> bool:
    """Return whether a server is up. One that refuses the request is."""
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        urllib.request.urlopen(request, timeout=_SECONDS_FOR_AN_ANSWER).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except Exception as error:  # The client may trust certificates that Python does not.
        return "CERTIFICATE_VERIFY_FAILED" in str(error)
    return True
