"""The state of callbacks that only ever grows: Keras's `History`, and `CSVLogger`'s text.

In each checkpoint it would make a run's last save many times as large as its first. So it is kept
in a log of the run, to which each save adds what is new.
"""

from __future__ import annotations

import json
from typing import Any, Mapping, Sequence

from ..core.line_logs import LineLog, parse_row, read_lines
from ..core.run_directory import RunDirectory
from ..runtime import stock_callbacks
from .encoding import decode, encode
from .states import named


class HistoryLog:
    """The rows of one call to `fit`. Each has its `step`, the `fit`'s number, and `added`."""

    def __init__(self, directory: RunDirectory, fit: int) -> None:
        self._log = LineLog(directory.history, directory.check_ownership)
        self._fit = fit
        self._lengths: dict[str, Any] = {}

    def save(self, callbacks: Sequence[Any], step: int) -> None:
        """Write what the callbacks have recorded since the last save."""
        added = {}
        for name, callback in named(callbacks):
            records = stock_callbacks.records_of(callback, self._lengths.get(name, {}))
            if records is not None and (name not in self._lengths or _has_content(records)):
                added[name] = records
        if added:
            row = {"step": step, "fit": self._fit, "added": encode(added, [])}
            self._log.add(f"{json.dumps(row)}\n")
            _count(self._lengths, added)
        self._log.flush()

    def load(self, step: int, size: int) -> tuple[dict[str, Any], bool]:
        """Return the records as a checkpoint saw them, and whether none is missing.

        Args:
            step: The checkpoint's step.
            size: How many bytes the log then held.
        """
        records: dict[str, Any] = {}
        read, is_whole = 0, True
        for line in read_lines(self._log.path):
            if read + len(line) > size:
                break
            read, row = read + len(line), parse_row(line) or {}
            if row.keys() != {"step", "fit", "added"} or not line.endswith(b"\n"):
                is_whole = False
            elif row["fit"] == self._fit and row["step"] <= step:
                _extend(records, decode(row["added"], [].__getitem__))
        self._lengths = {}
        _count(self._lengths, records)
        return records, is_whole and read == size


def _has_content(records: Any) -> bool:
    return any(map(_has_content, records.values())) if isinstance(records, dict) else bool(records)


def _count(lengths: dict[str, Any], added: Mapping[str, Any]) -> None:
    for key, part in added.items():
        if isinstance(part, dict):
            _count(lengths.setdefault(key, {}), part)
        else:
            lengths[key] = lengths.get(key, 0) + len(part)


def _extend(records: dict[str, Any], added: Mapping[str, Any]) -> None:
    for key, part in added.items():
        if isinstance(part, dict):
            _extend(records.setdefault(key, {}), part)
        elif key in records:
            records[key] += part
        else:
            records[key] = part
