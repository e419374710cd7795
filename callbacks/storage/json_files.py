"""Strict JSON, and JSON Lines files.

A non-finite number is written as "NaN", "Infinity" or "-Infinity", so that any parser reads it.
A JSON Lines file grows by whole lines, and may end in one that a crash has cut short.
"""

from __future__ import annotations

import contextlib
import enum
import json
import math
import os
import time
from pathlib import Path
from typing import IO, Any, Callable, Iterator, Mapping

_ENCODER = json.JSONEncoder(allow_nan=False)

_SECONDS_BETWEEN_WRITES = 0.2
_BYTES_AT_ONCE = 2**16
# Nine digits give a float32 back exactly.
FLOAT32_FORMAT = "%.9g"


def plain(value: Any) -> Any:
    """Return `value` in JSON's own types. What has no such form becomes its text."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return plain(value.tolist())
    return str(value)


def dumps(value: Any, indent: int | None = None) -> str:
    """Return strict JSON text."""
    if indent is None:
        try:
            return _ENCODER.encode(value)  # Most rows are plain already, and this is far faster.
        except (TypeError, ValueError):
            pass
    return json.dumps(_spell_out(plain(value)), indent=indent, allow_nan=False)


def number_in(value: Any) -> Any:
    """Return the number that `dumps` has spelt out as text, and any other value as it is."""
    return float(value) if value in ("NaN", "Infinity", "-Infinity") else value


def _spell_out(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_out(item) for item in value]
    return value


class LineLog:
    """A file that grows by whole lines, which reach it within a fraction of a second.

    After a failed write, each flush fails too. Later lines would leave a gap, and a checkpoint
    would count the log as complete.

    Args:
        path: The file.
        check: Is called before each write, and raises if the file is not to be written.
    """

    def __init__(self, path: Path, check: Callable[[], None]) -> None:
        self.path = path
        self._check = check
        self._waiting: list[str] = []
        self._written_at = -math.inf
        self._failure: OSError | None = None

    def add(self, lines: str) -> None:
        self._waiting.append(lines)
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._waiting:
            text, self._waiting = "".join(self._waiting), []
            try:
                self._check()
                append_text(self.path, text, mend=self._written_at == -math.inf)
            except OSError as error:
                self._failure = error
                raise
            self._written_at = time.monotonic()


def append_text(path: Path, text: str, mend: bool = False) -> None:
    """Add whole lines to a file. With `mend`, first drop a line that a crash has torn."""
    try:
        with path.open("a+b" if mend else "ab") as file:
            start, last = next(lines_backwards(file), (0, b"\n")) if mend else (0, b"\n")
            if not last.endswith(b"\n"):
                if parse_row(last) is None:
                    file.truncate(start)
                else:
                    text = f"\n{text}"
            file.write(text.encode())
    except OSError as error:
        error.filename = str(path)  # A failed write names no file.
        raise


def parse_row(line: bytes) -> dict[str, Any] | None:
    """Return a line's row, or None if it is torn or garbled."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


def read_lines(path: Path) -> list[bytes]:
    """Return a file's lines, with their ends. A file that does not exist has none."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.readlines()
    return []


def lines_backwards(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its offset, from the last to the first."""
    at, rest = file.seek(0, os.SEEK_END), b""
    while at:
        size = min(max(_BYTES_AT_ONCE, len(rest)), at)
        at = file.seek(at - size)
        rest = file.read(size) + rest
        end = len(rest)
        while start := rest.rfind(b"\n", 0, end - 1) + 1:
            yield at + start, rest[start:end]
            end = start
        rest = rest[:end]
    if rest:
        yield 0, rest
