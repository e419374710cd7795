"""Rows as short lines for a person to read."""

from __future__ import annotations

import logging
import re
from typing import Any, Iterator, Sequence

from ..callback import Sink
from ..core.datasets import split_key
from ..core.executions import Logs, is_among
from ..core.messages import console, show
from ..core.rows import Row
from ..core.targets import TARGET_RESULTS

_COLUMNS = 100
_MOST_LINES = 3
_GAP = "  "
# Keras names an accuracy for the form of the labels, which takes a quarter of the line.
_FORM_OF_LABELS = re.compile(r"(sparse_)?categorical_(?=accuracy)|binary_(?=accuracy)")


class RunLoggingCallback(Sink):
    """Shows each row's step, epoch, metrics, learning rate, throughput and time left.

        step  120  epoch  1.50  loss 0.4219  accuracy 0.8750  lr 1.00e-03  9,464 samples/s  12s left

    The lines go to the logger `logging_callback` or, if logging would drop them, are printed.
    """

    _state_key = "RunLoggingCallback"
    evaluation_prefix = "val_"

    def write(self, rows: list[Row]) -> None:
        if console.level > logging.INFO:
            return
        keys = self._view.keys
        for row in rows:
            for part in _by_dataset(row, keys.datasets):
                for line in lines_for(part, keys.measured, self._step_digits(), keys.datasets):
                    show(console, line, keys.are_on_a_progress_bar)

    def begin(self) -> None:
        self._first_step = self._view.progress.step
        # The lines show these keys, with which the bar would grow too wide for the terminal.
        self._view.keys.hide_from_progress_bar("throughput", "lr")

    def _step_digits(self) -> int:
        params = self.params or {}
        last = self._first_step + (params.get("steps") or 0) * (params.get("epochs") or 0)
        return min(max(len(str(last)), 4), 7)


def _by_dataset(row: Row, datasets: Sequence[str]) -> list[Row]:
    """Return a row in parts, so that each named data set gets a line of its own."""
    parts: dict[str | None, Logs] = {None: {}}
    for key, value in row.values.items():
        dataset = split_key(str(key), datasets)[0]
        parts.setdefault(dataset if dataset in datasets else None, {})[key] = value
    return [row._replace(values=values) for values in parts.values() if values]


def lines_for(
    row: Row, measured: set[str], step_digits: int, datasets: Sequence[str] = ()
) -> list[str]:
    """Return a row's line, and up to two more for metrics that do not fit in it."""
    metrics, ending = list(_metrics(row, measured, datasets)), list(_ending(row))
    if not metrics and not ending:
        return []
    step = "-" if row.step is None else row.step
    epoch = "-" if row.epoch is None else f"{row.epoch:.2f}"
    start = f"step {step:>{step_digits}}{_GAP}epoch {epoch:>5}"
    room = _COLUMNS - len(start) - sum(len(_GAP + field) for field in ending)
    lines = [_GAP.join([start, *_fitting(metrics, room), *ending]).rstrip()]
    while metrics and len(lines) < _MOST_LINES:
        more = f"{_GAP}+{len(metrics)} more" if len(lines) == _MOST_LINES - 1 else ""
        fields = _fitting(metrics, _COLUMNS - len(start) - len(more))
        left_out = [f"+{len(metrics)} more"] if metrics and more else []
        lines.append(_GAP.join([" " * len(start), *fields, *left_out]).rstrip())
    return lines


def _fitting(fields: list[str], room: int) -> list[str]:
    """Take as many from the list's start as there is room for."""
    taken = []
    while fields and (room := room - len(_GAP + fields[0])) >= 0:
        taken.append(fields.pop(0))
    return taken


def _metrics(row: Row, measured: set[str], datasets: Sequence[str]) -> Iterator[str]:
    names = {key: str(key) for key in row.values}
    metrics = {key: split_key(name, datasets)[1] for key, name in names.items()}
    for key in sorted(names, key=lambda key: (metrics[key] != "loss", names[key])):
        value, name = row.values[key], names[key]
        is_hidden = metrics[key] in TARGET_RESULTS or is_among(metrics[key], measured)
        if isinstance(value, (int, float)) and not is_hidden:
            short = _FORM_OF_LABELS.sub("", name)
            shown = "".join(filter(str.isprintable, name if short in names else short))
            yield f"{shown if len(shown) <= 40 else shown[:37] + '...'} {_number(value):>6}"
    if "lr" not in row.values:  # Several optimizers, none of which is the compiled one.
        rates = (key for key in sorted(names.values()) if key.startswith("lr/"))
        yield from (f"{key[:40]} {row.values[key]:.2e}" for key in rates)


def _ending(row: Row) -> Iterator[str]:
    """Yield the fields that follow a window's metrics. One that has no value yet stays blank."""
    if not row.training:
        return
    values = row.values
    if isinstance(values.get("lr"), float):
        yield f"lr {values['lr']:.2e}"
    unit, key = ("tokens", "tokens_per_second") if "tokens" in values else ("samples", "throughput")
    rate, seconds = values.get(key), values.get("eta_seconds")
    yield ("" if rate is None else f"{_rate(rate)} {unit}/s").rjust(8 + len(unit) + 2)
    yield ("" if seconds is None else f"{_duration(seconds)} left").rjust(8)


def _number(value: Any) -> str:
    size = abs(value)
    if isinstance(value, int) or not 0 < size < float("inf"):
        return f"{value:.4f}" if isinstance(value, float) else str(value)
    if not 0.001 <= size < 1e6:
        return f"{value:.1e}"
    return f"{value:.{max(5 - len(str(int(round(size, 4)))), 0)}f}"


def _rate(rate: float) -> str:
    if rate >= 999_999:
        return f"{rate / 1e6:.2f}M"
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _duration(seconds: float) -> str:
    """Return two digits and a unit, since the estimate is no better than that."""
    for unit, length in (("s", 1), ("m", 60), ("h", 3600)):
        if round(seconds / length) < 100:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds / 86400:.0f}d"
