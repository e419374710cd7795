"""What can be read of a run's history log without Keras. `callback_states.py` writes it."""

from __future__ import annotations

from typing import Any, Iterator

from .json_files import parse_row, read_lines
from .run_directory import RunDirectory

# A key of a row's `added` that is no callback's. No class can have such a name.
DESCRIPTION = "the description"


def call_ends(directory: RunDirectory, until_step: float) -> list[int]:
    """Return the last saved step of each call to `fit`, in order, as the run stood at a step."""
    ends = {row["fit"]: row["step"] for row in _rows(directory) if row["step"] <= until_step}
    return list(ends.values())


def last_description(directory: RunDirectory) -> dict[str, dict[str, Any]]:
    """Return the whole description of the last call that has saved. Older runs have none."""
    logged = (parts for row in _rows(directory) for parts in row["added"].get(DESCRIPTION, ()))
    return {name: part for parts in logged for name, part in parts.items()}


def _rows(directory: RunDirectory) -> Iterator[dict[str, Any]]:
    for row in map(parse_row, read_lines(directory.history)):
        if row and row.keys() == {"step", "fit", "added"}:
            yield row
