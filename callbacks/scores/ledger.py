"""validation.jsonl: the scores of a run's checkpoints."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Collection, ContextManager, Dict, Iterable, Mapping, NamedTuple

from ..core.messages import Notices
from ..storage import json_files
from ..storage.files import write_bytes
from ..storage.json_files import append_text, parse_row, read_lines
from ..storage.locks import taking_turns
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import SetAside

ValidationRow = Dict[str, Any]


class Fingerprint(NamedTuple):
    """What a row's scores were computed from. In the file it is `weights` or `weights-data`.

    Attributes:
        weights: The checkpoint's checksum.
        data: A digest of the data and the metrics. It is empty for the scores that `fit` logged.
    """

    weights: str | None
    data: str = ""

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Fingerprint:
        return cls(*str(row["fingerprint"]).split("-", 1))

    @property
    def text(self) -> str | None:
        return f"{self.weights}-{self.data}" if self.data else self.weights


class Ledger:
    """A row for each checkpoint that has been judged, which outlives the checkpoint's file."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._notices = Notices()
        self._forget()

    def rows(self) -> list[ValidationRow]:
        """Return the last row of each checkpoint, in order of step."""
        self._catch_up()
        return in_order(self._latest.values())

    def rows_of_fit(self) -> list[ValidationRow]:
        """Return `rows` as if only `fit` had added any. A validator may have used other data."""
        self._catch_up()
        return in_order(self._latest_of_fit.values())

    def is_ours(self) -> bool:
        """Return whether the file begins as fitrig's do, or is empty."""
        with self._directory.validation.open("rb") as file:
            first = file.readline()
        return not first or _row_of(first) is not None

    def row_of(self, checkpoint: Path) -> ValidationRow | None:
        """Return a checkpoint's last row."""
        self._catch_up()
        return self._latest.get(self.name_of(checkpoint))

    def validated(self, checkpoints: Iterable[Path]) -> list[ValidationRow]:
        """Return the rows of those whose last row is a validator's."""
        self._catch_up()
        rows = (self._latest.get(self.name_of(path)) for path in checkpoints)
        return [row for row in rows if row and Fingerprint.of(row).data]

    def name_of(self, checkpoint: Path) -> str:
        return Path(os.path.relpath(checkpoint, self._directory.path)).as_posix()

    def add(
        self, checkpoint: Path, metadata: Mapping[str, Any], fingerprint: Fingerprint, **fields: Any
    ) -> ValidationRow:
        """Add and return a row, whose `fields` are `metrics` or `error`."""
        row = {
            "checkpoint": self.name_of(checkpoint),
            **{key: metadata.get(key) for key in ("step", "epoch", "seconds")},
            "fingerprint": fingerprint.text,
            **fields,
        }
        with self._writing():
            append_text(self._directory.validation, json_files.dumps(row) + "\n", mend=True)
        return row

    def set_aside_after(self, step: int, aside: SetAside) -> None:
        """Take out garbled rows, and those after a step, which a resumed run trains again."""
        path = self._directory.validation
        kept: list[bytes] = []
        taken: list[bytes] = []
        with self._writing():
            self._catch_up()  # It warns of garbled rows.
            for line in read_lines(path):
                row = _row_of(line)
                (kept if row and (row["step"] or 0) <= step else taken).append(line)
            if taken:
                aside.add(path.name, b"".join(taken))
                write_bytes(path, b"".join(kept))

    def _forget(self) -> None:
        self._latest: dict[str, ValidationRow] = {}
        self._latest_of_fit: dict[str, ValidationRow] = {}
        self._lines_read = self._bytes_read = 0
        self._last_line = b""

    def _catch_up(self) -> None:
        """Read the lines that the file has gained; or all of it, if it has been written anew."""
        try:
            file = self._directory.validation.open("rb")
        except FileNotFoundError:
            self._forget()
            return
        with file:
            file.seek(self._bytes_read - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._forget()
                file.seek(0)
            for line in file:
                self._take(line)

    def _take(self, line: bytes) -> None:
        row = _row_of(line)
        if row is not None:
            self._latest[row["checkpoint"]] = row
            if not Fingerprint.of(row).data:
                self._latest_of_fit[row["checkpoint"]] = row
        if not line.endswith(b"\n"):  # It may be on its way to the disk, and is read again.
            return
        self._lines_read, self._last_line = self._lines_read + 1, line
        self._bytes_read += len(line)
        if row is None and line.strip():
            self._notices.warn(
                "garbled",
                f"line {self._lines_read} of {self._directory.validation.name} is garbled, and is "
                "left out. A checkpoint that is still there gets its row again at the next resume "
                "or validation.",
            )

    def _writing(self) -> ContextManager[None]:
        self._directory.check_ownership()
        return taking_turns(self._directory.private / "ledger_lock")


def _row_of(line: bytes) -> ValidationRow | None:
    row = parse_row(line) or {}
    has_place = isinstance(row.get("checkpoint"), str) and "step" in row
    has_result = isinstance(row.get("metrics"), dict) or "error" in row
    if not (has_place and has_result and isinstance(row["step"] or 0, int)):
        return None
    for key in ("epoch", "fingerprint"):  # Without the latter, a validator evaluates it again.
        row.setdefault(key, None)
    return row


def in_order(rows: Collection[ValidationRow]) -> list[ValidationRow]:
    # Files that fitrig did not write have only an epoch. An average follows its last member.
    clock = "epoch" if any(row["step"] is None for row in rows) else "step"
    return sorted(rows, key=lambda row: (row.get(clock) or 0, "averaged" in row))
