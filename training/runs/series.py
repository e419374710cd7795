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

from ...callbacks.core.rows import KIND, TIME
from ...callbacks.storage.log_tail import LogTail
from .values import number

Floats = NDArray[np.float64]

_MEDIA = b'{"media": '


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


class LogReader:
    """Keeps a log's columns. Each `refresh` reads only what the log has gained.

    Attributes:
        series: Each key that has numbers. A log that does not exist has none.
        rows_with_media: The rows that name an image, a table or a histogram.
    """

    def __init__(self, path: Path) -> None:
        self.series: dict[str, Series] = {}
        self.rows_with_media: list[dict[str, Any]] = []
        self._tail = LogTail(path)

    def refresh(self) -> LogReader:
        parts: defaultdict[str, list[Series]] = defaultdict(list)
        while any(found := self._tail.read()):
            lines, is_void = found
            if is_void:  # A resume has cut the log.
                self.series, self.rows_with_media, parts = {}, [], defaultdict(list)
            for key, part in _columns(rows_in(lines)):
                parts[key].append(part)
            self.rows_with_media += rows_in([line for line in lines if _MEDIA in line])
        joined = dict(self.series)
        for key, new in parts.items():
            each = [joined[key], *new] if key in joined else new
            joined[key] = Series(
                *map(np.hstack, zip(*((p.steps, p.values) for p in each), strict=True))
            )
        self.series = joined
        return self


def read_series(path: Path) -> dict[str, Series]:
    return LogReader(path).refresh().series


def _columns(rows: list[dict[str, Any]]) -> Iterator[tuple[str, Series]]:
    steps, has_step = _column(rows, "step")
    has_step &= np.isfinite(steps)
    # Rows come in a few shapes, so it is quicker to find those than to visit every key.
    for key in dict.fromkeys(key for keys in dict.fromkeys(map(tuple, rows)) for key in keys):
        if key not in ("step", KIND, TIME):
            values, present = _column(rows, key)
            present &= has_step
            if present.any():
                part = Series(steps, values)
                yield key, part if present.all() else part.at(present)


def rows_in(lines: list[bytes]) -> list[dict[str, Any]]:
    """Parse many lines in one call, and pass over torn ones."""
    return [row for row in _parsed(lines) if type(row) is dict]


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
