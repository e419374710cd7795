"""validation.jsonl, and the deleting of checkpoints that it justifies."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Collection, ContextManager, Dict, Iterable, Mapping

from ..core import strict_json
from ..core.files import append_text, read_rows, write_text
from ..core.locks import FileLock, taking_turns
from ..core.run_directory import RunDirectory
from .format import read_metadata
from .names import list_checkpoints, step_in_name
from .retention import Retention

Row = Dict[str, Any]


class Ledger:
    """A row for each checkpoint that has been judged, which outlives the checkpoint's file.

    Attributes:
        follower: Held by a sweep that follows the run. Nothing is deleted before it has seen it.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self.follower = FileLock(directory.private / "follower_lock")

    def rows(self) -> list[Row]:
        """Return the last row of each checkpoint, in order of step."""
        return _latest(read_rows(self._directory.validation))

    def rows_of_fit(self) -> list[Row]:
        """Return `rows` as if no sweep had added any. A sweep may have used other data."""
        return _latest(row for row in read_rows(self._directory.validation) if not _is_swept(row))

    def name_of(self, checkpoint: Path) -> str:
        return Path(os.path.relpath(checkpoint, self._directory.path)).as_posix()

    def add(self, checkpoint: Path, metadata: Mapping[str, Any], **fields: Any) -> Row:
        """Add and return a row, whose `fields` are `fingerprint` and `metrics` or `error`."""
        place = {key: metadata.get(key) for key in ("step", "epoch", "seconds")}
        row = {"checkpoint": self.name_of(checkpoint), **place, **fields}
        with self._writing():
            append_text(self._directory.validation, strict_json.dumps(row) + "\n", mend=True)
        return row

    def forget_after(self, step: int) -> None:
        """Drop the rows of a future that a resumed run is about to train again."""
        with self._writing():
            rows = read_rows(self._directory.validation)
            kept = [row for row in rows if (row.get("step") or 0) <= step]
            if len(kept) < len(rows):
                text = "".join(f"{strict_json.dumps(row)}\n" for row in kept)
                write_text(self._directory.validation, text)

    def prune(
        self, retention: Retention, scores: Mapping[int, float], mode: str, spared: Collection[int]
    ) -> None:
        """Delete this run's own checkpoints that are neither kept nor spared."""
        if not retention:
            return
        own = {
            step_in_name(path) or 0: path
            for path in list_checkpoints(self._directory.checkpoints)
            if self._is_own(path)
        }
        doomed = own.keys() - retention.kept(list(own), scores, mode) - set(spared)
        if doomed and self.follower.is_held():
            doomed &= {row["step"] for row in self.rows() if _is_swept(row)}
        for step in doomed:
            own[step].unlink(missing_ok=True)

    def _writing(self) -> ContextManager[None]:
        return taking_turns(self._directory.private / "ledger_lock")

    def _is_own(self, path: Path) -> bool:
        with contextlib.suppress(OSError, ValueError):
            metadata = read_metadata(path) or {}
            is_named_so = metadata.get("step") == step_in_name(path) and not path.is_symlink()
            return is_named_so and metadata.get("run_id") == self._directory.run_id
        return False


def _latest(rows: Iterable[Row]) -> list[Row]:
    latest = {row["checkpoint"]: row for row in rows if "checkpoint" in row and "step" in row}
    # Files that fitrig did not write have only an epoch. An average follows its last member.
    clock = "epoch" if any(row["step"] is None for row in latest.values()) else "step"
    return sorted(latest.values(), key=lambda row: (row.get(clock) or 0, "averaged" in row))


def _is_swept(row: Row) -> bool:
    """A sweep's fingerprint has a second part, for its data."""
    return "-" in str(row.get("fingerprint"))
