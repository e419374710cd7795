"""The runs that a page shows: those that are named, or the best of those under a folder."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....callbacks.buckets.run import run_directory
from ....callbacks.core.errors import BadInputError
from ....callbacks.storage.run_directory import RunDirectory, is_url
from ...runs.finding import Found, find_runs
from ...runs.listing import Entry, list_entries, sorted_by
from ...runs.sweeps import is_sweep, read_sweep
from .markup import Document
from .run_page import comparison_page, run_page
from .runs import Run, RunReader, short_names

Source = str | os.PathLike[str] | RunDirectory

_MOST_DRAWN = 10  # There are as many colours.
_SECONDS_BETWEEN_SEARCHES = 10.0


class Sources:
    """Reads its runs again for each `document`, but only what their logs have gained.

    Attributes:
        named: What the user has named, each once.
        runs: The runs that the last document draws, in its order.

    Raises:
        BadInputError: If a source does not exist.
    """

    def __init__(
        self, sources: Sequence[Source], storage_options: Mapping[str, Any] | None
    ) -> None:
        if not sources:
            raise BadInputError("A report needs a run directory or a sweep folder.")
        self.runs: list[Run] = []
        self._options = storage_options
        opened = (
            e if isinstance(e, RunDirectory) else run_directory(e, storage_options) for e in sources
        )
        distinct: dict[str, RunDirectory] = {}
        for each in opened:
            distinct.setdefault(_key_of(each), _existing(each))
        self.named = list(distinct.values())
        self._found: dict[str, Found] = {}
        self._readers: dict[str, RunReader] = {}
        self._searched_at: float | None = None

    def document(self, live_first: bool = False) -> Document:
        """Return the page. With `live_first`, a folder's live runs are drawn before its best."""
        found, ranking = self._search(), list[Entry]()
        for each in found:
            each.directory.refresh(all_logs=True)
        if len(found) > 1 and not all(each.holds_run for each in self.named):
            by_name = {each.directory.name: each for each in found}
            ranking = sorted_by(list_entries(found), "best")
            ranking.sort(key=lambda entry: entry["status"] == "unreadable")
            readable = [entry for entry in ranking if entry["status"] != "unreadable"]
            chosen = sorted(readable, key=lambda entry: live_first and entry["status"] != "running")
            drawn = {entry["run"] for entry in chosen[:_MOST_DRAWN]}
            found = [by_name[name] for name in by_name if name in drawn] or found[:1]
        directories = [each.directory for each in found]
        self._readers = {
            _key_of(e): self._readers.get(_key_of(e)) or RunReader(e) for e in directories
        }
        names = short_names(directories)
        self.runs = [
            reader.read(name) for reader, name in zip(self._readers.values(), names, strict=True)
        ]
        is_alone = len(self.runs) == 1 and not ranking
        return run_page(self.runs[0]) if is_alone else comparison_page(self.runs, ranking)

    def _search(self) -> list[Found]:
        """Return the named runs, and the runs under the other sources."""
        now = time.monotonic()
        if self._searched_at is None or now - self._searched_at > _SECONDS_BETWEEN_SEARCHES:
            found = (each for source in self.named for each in self._runs_of(source))
            keyed = {_key_of(each.directory): each for each in found}
            self._found = {key: self._found.get(key, each) for key, each in keyed.items()}
            self._searched_at = now
        return list(self._found.values())

    def _runs_of(self, source: RunDirectory) -> list[Found]:
        if is_sweep(source.path):
            folders = (trial.folder for trial in read_sweep(source.path).trials if trial.folder)
            trials = (RunDirectory(os.path.relpath(folder)) for folder in folders)
            under = [Found(each) for each in trials if each.holds_run]
        else:
            under = [] if source.holds_any_run else find_runs(source.location, self._options)
        # With no run under it, reading the source says what is wrong with it.
        return [each for each in under if not each.is_sweep] or [Found(source)]


def _key_of(run: RunDirectory) -> str:
    return run.name if is_url(run.name) else os.path.realpath(run.path)


def _existing(run: RunDirectory) -> RunDirectory:
    if not os.path.isdir(run.path):
        problem = "is a file" if os.path.exists(run.path) else "does not exist"
        folder = Path(run.name).expanduser()
        raise BadInputError(f"{folder} {problem}. Give a run directory or a sweep folder.")
    return run
