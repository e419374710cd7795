"""Reading layers.jsonl, of which only as much is kept as a picture can show."""

from __future__ import annotations

from pathlib import Path

from ...callbacks.core.layer_stats import LayerStats, Row, split_off_last_step, stats_in
from ...callbacks.storage.log_tail import LogTail
from .series import rows_in

_MOST_LAYERS, _MOST_STEPS = 64, 400

Records = list[tuple[int, LayerStats]]


class LayersReader:
    """Keeps evenly spaced steps, and the last. A `refresh` reads only the new rows."""

    def __init__(self, path: Path) -> None:
        self._tail = LogTail(path)
        self._last: list[Row] = []  # The rows of a step that may have more to come.
        self._start_over()

    def refresh(self) -> Records:
        while any(found := self._tail.read()):
            lines, is_void = found
            if is_void:  # A resume has cut the log.
                self._start_over()
            whole, self._last = split_off_last_step([*self._last, *rows_in(lines)])
            for step, stats in stats_in(whole):
                self._add(step, stats)
        last = [(step, stats.grouped(_MOST_LAYERS)) for step, stats in stats_in(self._last)]
        return [*self._kept, *last]

    def _start_over(self) -> None:
        self._kept: Records = []
        self._last, self._seen, self._stride = [], 0, 1

    def _add(self, step: int, stats: LayerStats) -> None:
        if self._seen % self._stride == 0:
            self._kept.append((step, stats.grouped(_MOST_LAYERS)))
        self._seen += 1
        if len(self._kept) > _MOST_STEPS:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
