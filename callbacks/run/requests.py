"""Taking what `fitrig request` asks of a live run, and answering it. It needs no Keras.

A request is a file in the run. The trainer takes it away, and answers under `requests` in the
summary. So a run in a bucket needs nothing more than its inbox and its manifests.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Mapping

from ..storage.json_files import parse_row
from ..storage.run_directory import RunDirectory

ACTIONS = ("save", "validate", "profile", "stop")
# The exit code of a script that a request has stopped. No scheduler takes it for a preemption.
STOPPED = 4
_SECONDS_BETWEEN_LOOKS, _MOST_ANSWERS = 1.0, 20


class Requests:
    """The chief's side. An entry of the summary has an `id` and an `action` once it is taken.

    It then gains the `step` at which it was done, with any `results`; or why it was `refused`.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._open: dict[str, tuple[str, int]] = {}
        self._refusals: Mapping[str, str | None] = {}
        self._looked_at = time.monotonic()
        self._lock: Any = None

    def begin(self, refusals: Mapping[str, str | None]) -> None:
        """Begin a call to `fit`. `refusals` has the reason for each action that it cannot do."""
        self._refusals, self._open, self._lock = refusals, {}, threading.Lock()

    def take(self, step: int) -> list[str]:
        """Return the actions that have been asked for since the last look."""
        if time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return []
        self._looked_at, taken = time.monotonic(), []
        with contextlib.suppress(OSError, TypeError):  # It has just been withdrawn, or is garbled.
            for path in sorted(self._directory.requests.glob("[!.]*.json")):
                request = parse_row(path.read_bytes()) or {}
                path.unlink()
                is_whole = request.keys() >= {"id", "action", "expires"}
                taken += [request] * (is_whole and request["expires"] > time.time())
        return [each["action"] for each in taken if self._accept(each, step)]

    def done(self, action: str, step: int, **more: Any) -> None:
        """Answer the requests for an action that were taken by this step, from any thread."""
        for key, (asked_for, since) in list(self._open.items()):
            if asked_for == action and since <= step and self._open.pop(key, None) is not None:
                self._answer(key, action, step=step, **more)

    def note_checkpoint(self, metadata: Mapping[str, Any]) -> None:
        self.done("save", metadata["step"])

    def end(self) -> None:
        for key, (action, _) in list(self._open.items()):
            del self._open[key]
            self._answer(key, action, refused="training has ended first")
        self._lock = None  # A list of callbacks can be copied.

    def _accept(self, request: Mapping[str, Any], step: int) -> bool:
        key, action = request["id"], request["action"]
        refusal = self._refusals.get(action) if action in ACTIONS else "its fitrig is too old"
        self._answer(key, action, **({"refused": refusal} if refusal else {}))
        if not refusal:
            self._open[key] = action, step
        return not refusal

    def _answer(self, key: str, action: str, **fields: Any) -> None:
        with self._lock or contextlib.nullcontext():
            earlier = (self._directory.surviving_summary() or {}).get("requests") or ()
            entries = [each for each in earlier if each["id"] != key][-_MOST_ANSWERS:]
            entries.append({"id": key, "action": action, **fields})
            self._directory.update_summary(requests=entries)
