"""Logs in a bucket, where an object cannot grow: each upload adds a piece.

A piece is `logs/<segment>/<offset>`, and only the trainer that began a segment writes to it. A
manifest holds, for each log, its `segments` as pairs of a name and the offset at which it ends, and
a checksum of the log's last bytes, its `tail`. Many pieces are sent again as one, under the key
`<offset>-merged`, so that no piece that counts is ever written over.
"""

from __future__ import annotations

import re
import uuid
import zlib
from pathlib import Path
from typing import Any, Callable, Mapping

from .bucket import Bucket

_PIECE = re.compile(r"logs/[^/]+/(\d{15})(-merged)?")
_TAIL_BYTES = 4096
# So many pieces are then sent again as one, so that a resume has few to fetch.
_MOST_PIECES = 100


class LogUploader:
    """Sends what a local log has gained. No byte is sent more than twice.

    Args:
        state: What the manifest holds of the log.
    """

    def __init__(self, bucket: Bucket, path: Path, state: Mapping[str, Any] | None) -> None:
        self._bucket = bucket
        self._path = path
        self._segments = [list(each) for each in state["segments"]] if state else []
        self._tail = state["tail"] if state else 0
        self._segment: str | None = None
        self._starts: list[int] = []

    @property
    def state(self) -> dict[str, Any]:
        return {"segments": [list(each) for each in self._segments], "tail": self._tail}

    @property
    def is_continued(self) -> bool:
        """Whether the local file still begins with what has been sent."""
        return self._tail_at(self._size) == self._tail

    def note_cut(self) -> None:
        """Note that a resume may have truncated the file. Its other lines are not sent again."""
        size = min(self._size, self._path.stat().st_size if self._path.exists() else 0)
        whole = [each for each in self._segments if each[1] < size]
        cut = [[name, size] for name, _ in self._segments[len(whole) :][:1] if size]
        self._segments, self._segment, self._tail = whole + cut, None, self._tail_at(size)

    def send(self, drop: Callable[[list[str]], None]) -> None:
        """Send the new lines. `drop` is given the keys of any pieces that have been merged."""
        if not self.is_continued:
            self._segments, self._segment, self._tail = [], None, 0
        start = self._size
        content = self._read(start)
        content = content[: content.rfind(b"\n") + 1]
        if not content:
            return
        end, merged = start + len(content), []
        if self._segment is not None and len(self._starts) >= _MOST_PIECES:
            start, merged = self._starts[0], self._starts
            content = self._read(start, end)
        segment = self._segment or f"{self._path.name}-{uuid.uuid4().hex[:12]}"
        self._bucket.write(_key(segment, start) + "-merged" * bool(merged), content)
        if self._segment is None:
            self._segments.append([segment, end])
            self._segment, self._starts = segment, []
        self._segments[-1][1], self._tail = end, self._tail_at(end)
        self._starts = [] if merged else [*self._starts, start]
        drop([_key(segment, each) for each in merged])

    @property
    def _size(self) -> int:
        return int(self._segments[-1][1]) if self._segments else 0

    def _tail_at(self, size: int) -> int:
        return zlib.crc32(self._read(max(size - _TAIL_BYTES, 0), size))

    def _read(self, start: int, stop: int | None = None) -> bytes:
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        except FileNotFoundError:
            return b""


def download_log(
    bucket: Bucket, state: Mapping[str, Any] | None, path: Path, had: Mapping[str, Any] | None
) -> None:
    """Make a file the log that a manifest describes.

    Args:
        had: The state of the log that the file now holds, if any. Only the rest is then fetched.

    Raises:
        FileNotFoundError: If a piece is missing, as when a trainer has just merged it.
    """
    segments: list[Any] = state["segments"] if state else []
    earlier: list[Any] = had["segments"] if had else []
    at = 0
    for (name, end), (earlier_name, earlier_end) in zip(segments, earlier):
        if name != earlier_name:
            break
        at = min(end, earlier_end)
        if end != earlier_end:
            break
    if not segments:
        path.unlink(missing_ok=True)
        return
    with path.open("ab") as file:
        file.truncate(at)
        for name, end in (each for each in segments if each[1] > at):
            wanted = []
            for start, size, key in _pieces(bucket, name):
                if start <= at < min(start + size, end):
                    wanted.append((key, slice(at - start, min(size, end - start))))
                    at = min(start + size, end)
            if at != end:
                raise FileNotFoundError(f"a piece of {path.name} is missing")
            for first in range(0, len(wanted), _MOST_PIECES):
                some = wanted[first : first + _MOST_PIECES]
                file.writelines(bucket.each(lambda piece: bucket.read(piece[0])[piece[1]], some))


def _pieces(bucket: Bucket, segment: str) -> list[tuple[int, int, str]]:
    """Return each piece's offset, size and key. A merged piece precedes those that it replaces."""
    sizes = bucket.list(f"logs/{segment}")
    found = ((int(m[1]), sizes[m[0]], m[0]) for m in map(_PIECE.fullmatch, sizes) if m)
    return sorted(found, key=lambda piece: (piece[0], -piece[1]))


def _key(segment: str, start: int) -> str:
    return f"logs/{segment}/{start:015d}"
