"""validation.jsonl: the scores of a run's checkpoints."""

from __future__ import annotations

import dataclasses
import os
import time
from pathlib import Path
from typing import Any, Collection, ContextManager, Dict, Mapping, NamedTuple

from ..core.datasets import VALIDATION, continues, differ
from ..core.messages import Notices
from ..core.rows import TIME
from ..storage import json_files
from ..storage.files import write_bytes
from ..storage.json_files import append_text, parse_row, read_lines
from ..storage.locks import taking_turns
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import SetAside

ValidationRow = Dict[str, Any]


class Fingerprint(NamedTuple):
    """What a row's scores were computed from. In the file it is `weights` or `weights-sweep`.

    Attributes:
        weights: The checkpoint's checksum.
        sweep: See `Scoring`.
    """

    weights: str | None
    sweep: str = ""

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Fingerprint:
        return cls(*str(row["fingerprint"]).split("-", 1))

    @property
    def text(self) -> str | None:
        return f"{self.weights}-{self.sweep}" if self.sweep else self.weights


class Scoring(NamedTuple):
    """What gives checkpoints their scores. Rows of earlier releases have only the `sweep`.

    Attributes:
        dataset: The data set's name.
        data: Its id; see `core/datasets.py`.
        sweep: The id of a sweep's rows. It is empty for the scores that `fit` logs.
        settings: A digest of all that a sweep's scores are known to depend on, but the weights.
    """

    dataset: str = VALIDATION
    data: str | None = None
    sweep: str = ""
    settings: str | None = None


@dataclasses.dataclass
class Group:
    """The rows of one `Scoring`. Only the rows of one group are compared or replace one another.

    Attributes:
        rows: Each checkpoint's last row, by the checkpoint's name.
        last_line: Where in the file the group's latest row is.
    """

    scoring: Scoring
    rows: dict[str, ValidationRow] = dataclasses.field(default_factory=dict)
    last_line: int = 0


class Ledger:
    """A row for each checkpoint and data set. A row outlives the checkpoint's file."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._notices = Notices()
        self._forget()

    def groups(self, dataset: str | None = None) -> list[Group]:
        """Return a data set's groups, or all groups. The one that was last added to comes first."""
        self._catch_up()
        found = (each for each in self._groups if dataset in (None, each.scoring.dataset))
        return sorted(found, key=lambda each: -each.last_line)

    def group_of(self, scoring: Scoring) -> Group:
        """Return the group that a scoring's rows go in. It is empty if there are none yet."""
        self._catch_up()
        return self._find(scoring) or Group(scoring)

    def rows(self, dataset: str = VALIDATION, any_data: bool = False) -> list[ValidationRow]:
        """Return each checkpoint's last row on a data set, in order of step.

        If the name has stood for other data before, those rows are left out, unless `any_data`.
        """
        groups, rows = self.groups(dataset), {}
        for group in reversed(groups):
            if any_data or not differ(group.scoring.data, groups[0].scoring.data):
                rows.update(group.rows)
        return in_order(rows.values())

    def is_ours(self) -> bool:
        """Return whether the file begins as fitrig's do, or is empty."""
        with self._directory.validation.open("rb") as file:
            first = file.readline()
        return not first or row_in(first) is not None

    def name_of(self, checkpoint: Path) -> str:
        return Path(os.path.relpath(checkpoint, self._directory.path)).as_posix()

    def add(
        self,
        checkpoint: Path,
        place: Mapping[str, Any],
        weights: str | None,
        scoring: Scoring,
        **fields: Any,
    ) -> ValidationRow:
        """Add and return a row, whose `fields` are `metrics` or `error`."""
        row = {
            "checkpoint": self.name_of(checkpoint),
            **{key: place.get(key) for key in ("step", "epoch", "seconds")},
            "dataset": scoring.dataset,
            "data": scoring.data,
            "fingerprint": Fingerprint(weights, scoring.sweep).text,
            **({"settings": scoring.settings} if scoring.sweep else {}),
            **fields,
        }
        with self._writing():
            row.update({TIME: time.time()} if scoring.sweep else {})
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
                row = row_in(line)
                (kept if row and (row["step"] or 0) <= step else taken).append(line)
            if taken:
                aside.add(path.name, b"".join(taken))
                write_bytes(path, b"".join(kept))

    def _forget(self) -> None:
        self._groups: list[Group] = []
        # By the data set's name, and then the sweep or else the data of `fit`.
        self._by_id: dict[tuple[str, str | None], Group] = {}
        self._latest_of_fit: dict[str, Group] = {}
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
        row = row_in(line)
        if row is not None:
            self._file_under_its_group(row)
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

    def _find(self, scoring: Scoring) -> Group | None:
        found = self._by_id.get((scoring.dataset, scoring.sweep or scoring.data))
        if scoring.sweep or (found is not None and scoring.data):
            return found
        latest = self._latest_of_fit.get(scoring.dataset)
        return latest if latest and continues(latest.scoring.data, scoring.data) else None

    def _file_under_its_group(self, row: ValidationRow) -> None:
        scoring = scoring_of(row)
        group = self._find(scoring)
        if group is None:
            self._groups.append(group := Group(scoring))
        group.scoring = scoring if scoring.data else group.scoring
        group.rows[row["checkpoint"]], group.last_line = row, self._lines_read
        self._by_id[scoring.dataset, scoring.sweep or scoring.data] = group
        if not scoring.sweep:
            self._latest_of_fit[scoring.dataset] = group

    def _writing(self) -> ContextManager[None]:
        self._directory.check_ownership()
        return taking_turns(self._directory.private / "ledger_lock")


def row_in(line: bytes) -> ValidationRow | None:
    """Return a line's row, or None if it is garbled."""
    row = parse_row(line) or {}
    has_place = isinstance(row.get("checkpoint"), str) and "step" in row
    has_result = isinstance(row.get("metrics"), dict) or "error" in row
    if not (has_place and has_result and isinstance(row["step"] or 0, int)):
        return None
    for key in ("epoch", "fingerprint"):  # Without the latter, a validator evaluates it again.
        row.setdefault(key, None)
    row.setdefault("dataset", VALIDATION)  # Up to version 0.2, a run had no other.
    are_names = all(isinstance(row.get(key) or "", str) for key in ("data", "settings"))
    return row if are_names and isinstance(row["dataset"], str) else None


def scoring_of(row: Mapping[str, Any]) -> Scoring:
    dataset, sweep = row.get("dataset", VALIDATION), Fingerprint.of(row).sweep
    return Scoring(dataset, row.get("data"), sweep, row.get("settings"))


def in_order(rows: Collection[ValidationRow]) -> list[ValidationRow]:
    # Files that fitrig did not write have only an epoch. An average follows its last member.
    clock = "epoch" if any(row["step"] is None for row in rows) else "step"
    return sorted(rows, key=lambda row: (row.get(clock) or 0, "averaged" in row))
