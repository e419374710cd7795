"""The columns of a JSON Lines log as arrays, and thinning a long one to its outline and spikes."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from ....callbacks.core.rows import KIND, TIME

Floats = NDArray[np.float64]

_BYTES_AT_ONCE = 2**18
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


@dataclass(frozen=True)
class Series:
    """One key's values, which need not be finite, at the steps that have one."""

    steps: Floats
    values: Floats

    def __len__(self) -> int:
        return len(self.steps)

    def at(self, where: NDArray[Any]) -> Series:
        return Series(self.steps[where], self.values[where])

    def finite(self) -> Series:
        return self.at(np.isfinite(self.values))


def number(value: Any) -> float | None:
    """Return the number that a value in strict JSON stands for, or None if it is not one."""
    if type(value) in (int, float) or value in _NOT_FINITE:
        with contextlib.suppress(OverflowError):
            return float(value)
    return None


def read_series(path: Path) -> dict[str, Series]:
    """Return each key of a log that has numbers. A log that does not exist has none."""
    parts: defaultdict[str, list[Series]] = defaultdict(list)
    for rows in _batches_of_rows(path):
        steps, has_step = _column(rows, "step")
        has_step &= np.isfinite(steps)
        # Rows come in a few shapes, so it is quicker to find those than to visit every key.
        for key in dict.fromkeys(key for keys in dict.fromkeys(map(tuple, rows)) for key in keys):
            if key not in ("step", KIND, TIME):
                values, present = _column(rows, key)
                part = Series(steps, values)
                present &= has_step
                if present.any():
                    parts[key].append(part if present.all() else part.at(present))
    return {
        key: Series(np.hstack([p.steps for p in each]), np.hstack([p.values for p in each]))
        for key, each in parts.items()
    }


def _batches_of_rows(path: Path) -> Iterator[list[dict[str, Any]]]:
    """Parse many lines in one call, pass over torn ones, and never hold a million dicts."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        while lines := file.readlines(_BYTES_AT_ONCE):
            yield [row for row in _parsed(lines) if type(row) is dict]


def _parsed(lines: list[bytes]) -> list[Any]:
    try:
        # pydantic's parser reads long floats several times as fast as `json`.
        return list(from_json(b"[" + b",".join(lines) + b"]"))
    except ValueError:
        half = len(lines) // 2  # Close in on the line that a crash has torn.
        return _parsed(lines[:half]) + _parsed(lines[half:]) if half else []


def _column(rows: list[dict[str, Any]], key: str) -> tuple[Floats, NDArray[np.bool_]]:
    """Return a key's value in each row, and which rows have a number there."""
    values = [row.get(key) for row in rows]
    if set(map(type, values)) <= {int, float}:
        with contextlib.suppress(OverflowError):
            return np.array(values, np.float64), np.ones(len(rows), np.bool_)
    numbers = [number(value) for value in values]
    return np.array(numbers, np.float64), np.array([n is not None for n in numbers], np.bool_)


def thinned(series: Series, most: int) -> Series:
    """Return about `most` points: the ends, and the lowest and the highest of each stretch.

    A stretch also keeps its first value that is not finite, which breaks the line there.
    """
    if len(series) <= most:
        return series
    width = -(-len(series) // (most // 2 - 1))
    blocks = _blocks(series.values, width)
    finite = np.isfinite(blocks)
    starts = np.arange(len(blocks)) * width
    kept = np.hstack(
        [
            [0, len(series) - 1],
            starts + np.where(finite, blocks, np.inf).argmin(axis=1),
            starts + np.where(finite, blocks, -np.inf).argmax(axis=1),
            (starts + finite.argmin(axis=1))[~finite.all(axis=1)],
        ]
    )
    return series.at(np.unique(kept))


def means(series: Series, width: int) -> Series:
    """Return the mean of each `width` finite values, at the middle of their steps."""
    series = series.finite()
    starts = np.arange(0, len(series), width)
    counts = np.diff(starts, append=len(series))
    with np.errstate(over="ignore", invalid="ignore"):
        return Series(*(np.add.reduceat(a, starts) / counts for a in (series.steps, series.values)))


def _blocks(values: Floats, width: int) -> Floats:
    # The last value is repeated to fill its block. It comes first, so argmin never picks a copy.
    return np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
