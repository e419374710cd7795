"""validation.jsonl, and the deleting of checkpoints that it justifies."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Collection, Dict, Mapping

from ..core import strict_json
from ..core.files import append_text, read_rows, write_text
from ..core.run_directory import RunDirectory
from .format import read_metadata
from .names import list_checkpoints, step_in_name
from .retention import Retention

Row = Dict[str, Any]


class Ledger:
    """A row for each checkpoint that has been judged, which outlives the checkpoint's file."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory

    def rows(self) -> list[Row]:
        """Return the last row of each checkpoint, in order of step."""
        rows = read_rows(self._directory.validation)
        latest = {row["checkpoint"]: row for row in rows if "checkpoint" in row and "step" in row}
        return sorted(latest.values(), key=lambda row: row["step"])

    def name_of(self, checkpoint: Path) -> str:
        return checkpoint.relative_to(self._directory.path).as_posix()

    def add(self, checkpoint: Path, metadata: Mapping[str, Any], **fields: Any) -> Row:
        """Add and return a row, whose `fields` are `fingerprint` and `metrics` or `error`."""
        place = {key: metadata.get(key) for key in ("step", "epoch", "seconds")}
        row = {"checkpoint": self.name_of(checkpoint), **place, **fields}
        append_text(self._directory.validation, strict_json.dumps(row) + "\n", mend=True)
        return row

    def forget_after(self, step: int) -> None:
        """Drop the rows of a future that a resumed run is about to train again."""
        rows = read_rows(self._directory.validation)
        kept = [row for row in rows if row.get("step", 0) <= step]
        if len(kept) < len(rows):
            write_text(
                self._directory.validation, "".join(f"{strict_json.dumps(r)}\n" for r in kept)
            )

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
        for step in own.keys() - retention.kept(list(own), scores, mode) - set(spared):
            own[step].unlink(missing_ok=True)

    def _is_own(self, path: Path) -> bool:
        with contextlib.suppress(OSError, ValueError):
            metadata = read_metadata(path) or {}
            is_named_so = metadata.get("step") == step_in_name(path) and not path.is_symlink()
            return is_named_so and metadata.get("run_id") == self._directory.run_id
        return False
