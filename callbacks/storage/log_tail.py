"""Reading what a log has gained since it was last read."""

from __future__ import annotations

from pathlib import Path

_BYTES_AT_ONCE = 2**20


class LogTail:
    """Gives a file's whole lines, each once. A resume may cut the file, and it then starts over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.start_over()

    def start_over(self) -> None:
        self._offset, self._last_line = 0, b""

    def read(self) -> tuple[list[bytes], bool]:
        """Return up to a megabyte of new lines, and whether the earlier lines are void."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last_line))
                is_void = file.read(len(self._last_line)) != self._last_line
                lines = [] if is_void else file.readlines(_BYTES_AT_ONCE)
        except FileNotFoundError:
            is_void, lines = self._offset > 0, []
        if is_void:
            self.start_over()
        if lines and not lines[-1].endswith(b"\n"):  # It is on its way to the disk.
            lines.pop()
        if lines:
            self._offset, self._last_line = self._offset + sum(map(len, lines)), lines[-1]
        return lines, is_void
