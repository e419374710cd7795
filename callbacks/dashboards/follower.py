"""Keeping one dashboard up to date with a run's logs, from a thread of its own."""

from __future__ import annotations

import contextlib
import shlex
import threading
from typing import Any, Callable, Mapping

from ..core.messages import Notices
from ..core.secrets import without_secrets
from ..storage.locks import FileLock
from ..storage.run_directory import RunDirectory
from .feed import Feed
from .messages import Dashboard
from .patience import Patience

_SECONDS_BETWEEN_LOOKS, _MOST_SECONDS_BETWEEN_TRIES = 1.0, 16.0


def sync_command(directory: RunDirectory, name: str) -> str:
    return f"fitrig sync {shlex.quote(directory.name)} --{name}"


class Follower:
    """Asks a dashboard how far it has got, and sends the rest. After a failure it asks again.

    A lock keeps two followers of one folder from sending to a dashboard at once.

    Args:
        dashboard: Where the rows go.
        directory: The run.
        run_id: The run's id on its dashboards.
        secrets: Values that an error's text must not show.

    Attributes:
        rows_sent: How many rows it has sent.
        failure: Why its last try has failed; None if that try has not.
        notices: Gives its warnings.
    """

    def __init__(
        self, dashboard: Dashboard, directory: RunDirectory, run_id: str, secrets: Any = None
    ) -> None:
        self.dashboard, self.rows_sent = dashboard, 0
        self.failure: str | None = None
        self.notices = Notices()
        self._directory, self._run_id, self._secrets = directory, run_id, secrets
        self._feed: Feed | None = None
        self._thread: threading.Thread | None = None
        self._wake, self._deciding = threading.Event(), threading.Lock()
        self._is_wanted = self._is_asked_anew = self._has_been_given_up = False
        self._status: str | None = None
        self._lock = FileLock(directory.private / f"{dashboard.name}_lock")

    def start(self, waits_its_turn: bool) -> bool:
        """Begin to follow. Unless it `waits_its_turn`, return False if another is at work."""
        with self._deciding:
            self._is_wanted, self._status, self._is_asked_anew = True, None, True
            if self._thread is None:
                if not waits_its_turn and not self._take_the_lock():
                    return False
                name = f"fitrig-{self.dashboard.name}"
                self._thread = threading.Thread(target=self._follow, name=name, daemon=True)
                self._thread.start()
        return True

    def finish(self, status: str | None) -> None:
        """Have the thread send what is left and the run's `status`, if any, and then end."""
        with self._deciding:
            self._is_wanted, self._status, self._is_asked_anew = False, status, True
        self._wake.set()

    def wait(self, is_stopped: Callable[[], bool], is_worth_a_wait: bool = True) -> bool:
        """After `finish`, return whether the dashboard has everything. If not, say how to send it.

        Args:
            is_stopped: Says whether the process has been told to stop.
            is_worth_a_wait: Whether to wait even for a dashboard that has been given up before.
        """
        thread, patience = self._thread, Patience(self.dashboard.is_reachable, is_stopped)
        if self._has_been_given_up and not is_worth_a_wait:
            return False
        while thread is not None and thread.is_alive():
            thread.join(0.1)
            if thread.is_alive() and patience.has_run_out():
                self.failure = self.failure or "it does not answer"
                break
        self._has_been_given_up = self.failure is not None
        if self._has_been_given_up:
            self.notices.warn(
                "behind",
                f"{self.dashboard.title} lacks some of the run's rows ({self.failure}). To send "
                f"them, run: {sync_command(self._directory, self.dashboard.name)}",
            )
        return not self._has_been_given_up

    def _take_the_lock(self) -> bool:
        with contextlib.suppress(OSError):  # Nobody can lock a run that cannot be written to.
            return self._lock.acquire()
        return True

    def _follow(self) -> None:
        pause, is_in_step = _SECONDS_BETWEEN_LOOKS, False
        while True:
            with self._deciding:
                is_last, status, self._is_asked_anew = not self._is_wanted, self._status, False
                self._wake.clear()
            has_the_lock = self._take_the_lock()
            if has_the_lock:
                is_in_step = self._try(is_in_step, is_last, status)
            else:
                self.failure = "another process is sending them"
            with self._deciding:
                if is_last and not self._is_asked_anew:
                    self._lock.release()
                    self._thread = None
                    return
            pause = min(2 * pause, _MOST_SECONDS_BETWEEN_TRIES)
            pause = pause if has_the_lock and not is_in_step else _SECONDS_BETWEEN_LOOKS
            self._wake.wait(pause)

    def _try(self, is_in_step: bool, is_last: bool, status: str | None) -> bool:
        """Send what the logs have gained. Return whether that has worked."""
        try:
            self._send(self._feed if is_in_step and self._feed else self._catch_up(), is_last)
            if is_last:
                self.dashboard.pause()
            if status is not None:
                self.dashboard.end(status)
        except Exception as error:
            text = " ".join(str(error).split())[:300] or type(error).__name__
            self._feed, self.failure = None, without_secrets(text, also_those_in=self._secrets)
            if not (is_last or self._has_been_given_up):  # By then, `wait` has said so.
                message = f"{self.dashboard.title} failed ({self.failure}). Training goes on."
                self.notices.warn("failure", f"{message} The rows are sent once it works again.")
            return False
        self.failure = None
        return True

    def _catch_up(self) -> Feed:
        cursor = self.dashboard.cursor()
        if self._feed is None or not self._feed.is_at(cursor):
            self._feed = Feed(self._directory, self._run_id, cursor, self.dashboard.draws_steps)
        return self._feed

    def _send(self, feed: Feed, is_last: bool) -> None:
        summary: Mapping[str, Any] = self._directory.surviving_summary() or {}
        for messages in feed.batches(summary, is_last):
            self.dashboard.describe(summary, feed.axes)
            if messages:
                self.dashboard.send(messages)
                self.rows_sent += len(messages)
