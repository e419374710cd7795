"""Sending word of a run's end, or of a stall, through Apprise and as W&B's alerts."""

from __future__ import annotations

import atexit
import threading
import time
from typing import Any, Sequence

from ..core.errors import BadInputError
from ..core.installation import needs_extra
from ..core.messages import logger
from ..core.process import at_fork
from ..core.secrets import without_secrets
from ..dashboards import wandb_runs
from ..storage.run_directory import RunDirectory
from ..storage.summaries import status_after

_SECONDS_AT_EXIT = 10.0
_MOST_CHARACTERS = 1000
# What has happened: Apprise's type of message, and W&B's level.
_LEVELS = {
    "finished": ("success", "INFO"),
    "interrupted": ("warning", "WARN"),
    "stalled": ("warning", "WARN"),
    "diverged": ("failure", "ERROR"),
    "failed": ("failure", "ERROR"),
}

_sending: list[threading.Thread] = []


class Notifier:
    """Sends each message from a thread of its own. A failure to send is only a warning.

    Args:
        urls: Apprise's URLs, which are secrets.
        alerts_wandb: Whether the active W&B run gets each message too.
        directory: The run.

    Raises:
        BadInputError: If Apprise is missing, or does not know a URL.
    """

    def __init__(self, urls: Sequence[str], alerts_wandb: bool, directory: RunDirectory) -> None:
        self._urls, self._alerts_wandb, self._directory = list(urls), alerts_wandb, directory
        self._has_trained = False
        if self._urls:
            _apprise_for(self._urls)

    def begin(self) -> None:
        """On the chief, send word once the run is closed, which may be after `fit`."""
        self._has_trained, self._directory.on_closed = False, self._on_closed

    def before_training(self) -> None:
        self._has_trained = True

    def send(self, event: str, text: str) -> None:
        """Send word that the run has `finished`, `stalled` and so on."""
        directory, (kind, level) = self._directory, _LEVELS[event]
        title = f"{directory.short_name[-40:]}: {event}"
        text = without_secrets(f"{text}\nThe run is {directory.identity}", directory.given_config)
        if self._alerts_wandb:
            wandb_runs.alert(title, text, level)
        if self._urls:
            thread = threading.Thread(None, self._post, "fitrig-notify", (title, text, kind))
            thread.daemon = True
            try:
                thread.start()
            except RuntimeError:  # Python is exiting, and starts no more threads.
                self._post(title, text, kind)
            else:
                _sending[:] = [*filter(threading.Thread.is_alive, _sending), thread]

    def _on_closed(self, error: BaseException | None) -> None:
        summary, status = self._directory.last_summary, status_after(error)
        text = f"It has trained {summary.get('steps') or 0:,} steps."
        if status in ("failed", "diverged"):
            problem = without_secrets(str(error), self._directory.given_config)
            text += f" {type(error).__name__}: {problem[:_MOST_CHARACTERS]}"
        elif best := summary.get("best"):
            scores = ", ".join(f"{k} {_shown(v)}" for k, v in (best.get("metrics") or {}).items())
            text += (
                f" Its best checkpoint is of step {best.get('step')}: {scores[:_MOST_CHARACTERS]}."
            )
        if error is not None or self._has_trained:
            self.send(status, text)

    def _post(self, title: str, text: str, kind: str) -> None:
        try:
            is_sent = _apprise_for(self._urls).notify(text, title, kind, body_format="text")
        except Exception:  # Its text might show the URL.
            is_sent = False
        if not is_sent:
            logger.warning("fitrig: notify_url has not taken the message %r.", title)


def wait_for_messages() -> None:
    """Give the messages that are on their way a few seconds, before the process ends."""
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    for thread in list(_sending):
        thread.join(max(deadline - time.monotonic(), 0))


def _apprise_for(urls: Sequence[str]) -> Any:
    try:
        import apprise
    except ImportError as error:
        raise needs_extra("notify_url", "notify", error) from None
    # Its own pool of threads would refuse work once Python has begun to exit.
    services = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False))
    if not all(map(services.add, urls)):
        raise BadInputError(
            "notify_url is no URL that Apprise knows, such as slack://..., mailto://... or "
            "json://HOST/PATH. It is not shown here, since it may be a secret."
        )
    return services


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


atexit.register(wait_for_messages)
at_fork(_sending.clear)
