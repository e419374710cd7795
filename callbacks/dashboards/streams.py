"""Turning each of a run's logs into the messages that a dashboard lacks.

A stream's place is no offset, because a resume cuts a log and writes its rows again. In a log of
training it is the last row's step, its number among that step's rows, a digest of its losses, and
how many resumes the run had had. In the other logs it begins with the last row's time.
"""

from __future__ import annotations

import abc
import datetime
import json
import math
import re
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ..core.by_value import digest_of
from ..core.datasets import prefix_of
from ..core.layer_stats import NORMS, LayerStats, split_off_last_step, stats_in
from ..core.rows import CUT_SHORT, KIND, TIME, TRAINING
from ..scores.ledger import Fingerprint, row_in
from ..storage.json_files import number_in, parse_row
from ..storage.log_tail import LogTail
from .messages import Message
from .thinning import Budget, outline

Row = Mapping[str, Any]
Resumes = Sequence[Mapping[str, Any]]

_NOT_VALUES = ("step", "epoch", KIND, TIME)
# Of a long backlog of steps, so many are kept of each megabyte, and those are thinned again.
_POINTS_OF_A_MEGABYTE = 1000
_MOST_GROUPS_OF_LAYERS = 16
# So a million steps with a period of 1 are under 2,000 messages.
_LEAST_GROWTH_OF_STEP = 1.005


class Stream(abc.ABC):
    """One log.

    Attributes:
        place: Where the dashboard is, once it has all the messages so far; None at the start.
        axes: The axis of each key in the log, also of those that the dashboard has already.
        has_more: Whether the last call to `read` has left lines to read.
    """

    def __init__(self, path: Path, place: Any) -> None:
        self.place, self.has_more = place, False
        self.axes: dict[str, str] = {}
        self._tail = LogTail(path)

    def read(self, resumes: Resumes, is_last: bool) -> list[Message]:
        """Return the next messages.

        Args:
            resumes: Those of the summary. Each has `differs` if it is known to train otherwise.
            is_last: Whether nothing more will be read for some time.
        """
        lines, is_void = self._tail.read()
        self.has_more = bool(lines) or is_void
        if is_void:
            self._start_over()
        return list(self._messages(lines, resumes, is_last))

    def _start_over(self) -> None:
        self._tail.start_over()

    @abc.abstractmethod
    def _messages(
        self, lines: list[bytes], resumes: Resumes, is_last: bool
    ) -> Iterator[Message]: ...

    def _message(self, row: Row, values: Row, is_training: bool, place: Any) -> Message:
        axis = "step" if is_training or row.get("epoch") is None else "epoch"
        for key in values.keys() - self.axes.keys():
            self.axes[key] = axis
        numbers = {k: number_in(v) if type(v) is str else v for k, v in values.items()}
        return Message(row.get("step"), row.get("epoch"), numbers, axis, row.get(TIME), place)


class TrainingStream(Stream):
    """A log that a resume cuts back. Steps that come out the same are not sent again."""

    def __init__(self, path: Path, place: Any) -> None:
        super().__init__(path, place)
        self._replaces_from: int | None = None
        self._start_over()

    def _start_over(self) -> None:
        super()._start_over()
        self._position, self._is_checked = (0, 0), self.place is None

    def _messages(self, lines: list[bytes], resumes: Resumes, is_last: bool) -> Iterator[Message]:
        for row in map(parse_row, lines):
            if not row or type(row.get("step")) is not int or row.get(KIND) == CUT_SHORT:
                continue
            step, number = self._position
            self._position = row["step"], number + 1 if row["step"] == step else 1
            place = [*self._position, self._digest(row), len(resumes)]
            message = self._message(row, self._values(row), self._is_training(row), place)
            if not self._is_checked and not self._check(place, resumes):
                return
            if self._is_new(self._position):
                yield self._sent(message)

    def _values(self, row: Row) -> Row:
        return {key: value for key, value in row.items() if key not in _NOT_VALUES}

    def _is_training(self, row: Row) -> bool:
        if KIND in row:
            return bool(row[KIND] == TRAINING)
        return not any(key.startswith("val_") for key in row)  # Version 0.2 wrote it.

    def _digest(self, row: Row) -> str:
        return digest_of({key: row[key] for key in row if key.endswith("loss")}, digits=6)

    def _is_new(self, position: tuple[int, int]) -> bool:
        return self.place is None or position > (self.place[0], self.place[1] or math.inf)

    def _sent(self, message: Message) -> Message:
        self.place, first, self._replaces_from = message.place, self._replaces_from, None
        return message._replace(replaces_from=first)

    def _check(self, place: list[Any], resumes: Resumes) -> bool:
        """Once the log has come to the dashboard's last row, see whether that row is the run's.

        If it is not, go back to the resume from which the run has gone another way; return False.
        """
        known: list[Any] = [*self.place, None, 0]
        step, number, digest, count = known[:4]
        if (place[0], place[1]) < (step, number or math.inf):
            return True
        self._is_checked, since = True, resumes[count or 0 :]
        if place[:2] == [step, number] and digest is not None:
            starts = [each["step"] for each in since or resumes[-1:]] or [0]
            starts = starts if place[2] != digest else []
        else:  # A period in seconds has cut other windows.
            starts = [each["step"] for each in since if each.get("differs")]
        if min(starts, default=step) >= step:
            return True
        self.place, self._replaces_from = [min(starts), None, None, len(resumes)], min(starts) + 1
        self._start_over()
        return False


class IncidentStream(TrainingStream):
    """incidents.jsonl."""

    def _values(self, row: Row) -> Row:
        keys = ("key", "value", "expected", "action", "layer")
        return {f"incident/{key}": row[key] for key in keys if row.get(key) is not None}


class StepStream(TrainingStream):
    """steps.jsonl, thinned to the outline of its losses. Its keys begin with `steps/`."""

    def __init__(self, path: Path, place: Any) -> None:
        self._budget = Budget()
        super().__init__(path, place)

    def _start_over(self) -> None:
        super()._start_over()
        self._waiting: list[Row] = []

    def _messages(self, lines: list[bytes], resumes: Resumes, is_last: bool) -> Iterator[Message]:
        rows = _rows_in(lines)
        for row in rows[-1:]:
            self._message(row, self._values(row), True, None)
        if rows and not self._is_checked and rows[-1]["step"] >= self.place[0]:
            row = next(row for row in rows if row["step"] >= self.place[0])
            if not self._check([row["step"], 1, self._digest(row)], resumes):
                return
        if rows and not self._is_new((rows[0]["step"], 1)):
            rows = [row for row in rows if row["step"] > self.place[0]]
        self._waiting += _thinned(rows, _POINTS_OF_A_MEGABYTE)
        points = 0 if self.has_more else self._budget.available(is_last)
        if points and self._waiting:
            rows, self._waiting = _thinned(self._waiting, points), []
            self._budget.spend(len(rows))
            for row in rows:
                place = [row["step"], 1, self._digest(row), len(resumes)]
                message = self._message({"step": row["step"]}, self._values(row), True, place)
                yield self._sent(message)

    def _values(self, row: Row) -> Row:
        return {f"steps/{key}": value for key, value in super()._values(row).items()}


class LayerStream(TrainingStream):
    """layers.jsonl: one message for a step, with a few groups of layers, and ever fewer steps."""

    def _start_over(self) -> None:
        super()._start_over()
        self._waiting: list[Row] = []

    def _messages(self, lines: list[bytes], resumes: Resumes, is_last: bool) -> Iterator[Message]:
        rows = self._waiting + _rows_in(lines)
        # The last step may have more rows to come, until a read finds nothing new.
        whole, self._waiting = split_off_last_step(rows) if lines else (rows, [])
        for step, stats in stats_in(whole):
            place = [step, 1, digest_of(stats.weight_norm.tolist(), digits=6), len(resumes)]
            if not self._is_checked and not self._check(place, resumes):
                return
            is_wanted = self.place is None or step > self.place[0] * _LEAST_GROWTH_OF_STEP
            if is_wanted or not self.axes:
                message = self._message({"step": step}, _by_group(stats), True, place)
            if is_wanted:
                yield self._sent(message)


def _by_group(stats: LayerStats) -> Row:
    """Return keys such as `layer_grad_norm/block_1`. Dashboards make a section of each prefix."""
    grouped = stats.grouped(_MOST_GROUPS_OF_LAYERS)
    names = [re.sub(r"[^\w. -]", ".", name)[-100:] for name in grouped.names]
    return {
        f"layer_{kind}/{name}": float(norm)
        for kind, norms in zip(NORMS, grouped[1:])
        for name, norm in zip(names, norms)
    }


class EvaluationStream(Stream):
    """evaluations.jsonl, which only grows."""

    def _messages(self, lines: list[bytes], resumes: Resumes, is_last: bool) -> Iterator[Message]:
        for row in filter(None, map(parse_row, lines)):
            values = {key: value for key, value in row.items() if key not in _NOT_VALUES}
            message = self._message(row, values, False, [row.get(TIME, 0.0)])
            if self.place is None or message.place > self.place:
                self.place = message.place
                yield message


class SweepStream(Stream):
    """The rows of sweeps in validation.jsonl. Those of `fit` are in metrics.jsonl too.

    Validators on several machines add their rows in any order, so none that has come since this
    object was made is passed over for its time.
    """

    def __init__(self, path: Path, place: Any) -> None:
        super().__init__(path, place)
        self._first_place, self._untimed = place or [-1.0], 0
        self._sent: set[float] = set()

    def _start_over(self) -> None:
        super()._start_over()
        self._untimed = 0

    def _messages(self, lines: list[bytes], resumes: Resumes, is_last: bool) -> Iterator[Message]:
        for row in filter(None, map(row_in, lines)):
            sweep = Fingerprint.of(row).sweep
            if not sweep or "metrics" not in row or "averaged" in row:
                continue
            self._untimed += TIME not in row  # Version 0.2 wrote it.
            seconds, prefix = row.get(TIME, self._untimed * 1e-9), prefix_of(row["dataset"])
            values = {prefix + key: value for key, value in row["metrics"].items()}
            place = [max(seconds, (self.place or [0.0])[0]), sweep, row["step"]]
            message = self._message(row, {**values, **row.get("so_far", {})}, False, place)
            is_known = seconds <= self._first_place[0] or seconds in self._sent
            if not (is_known or self._is_repeated(place, resumes)):
                self._sent.add(seconds)
                self.place = place
                yield message

    def _is_repeated(self, place: list[Any], resumes: Resumes) -> bool:
        """Return whether a resume has made a checkpoint again whose score the dashboard has."""
        known: list[Any] = [*self._first_place, None, None]
        seconds, sweep, last = known[:3]
        if sweep != place[1] or last is None or place[2] is None or place[2] > last:
            return False
        since = [each for each in resumes if _seconds_of(each) + 1 > seconds]
        since = [each for each in since if each["step"] < place[2]]
        return bool(since) and not any(each.get("differs") for each in since)


def _seconds_of(resume: Mapping[str, Any]) -> float:
    return datetime.datetime.fromisoformat(resume["time"]).timestamp()


def _rows_in(lines: list[bytes]) -> list[Row]:
    try:
        rows = json.loads(b"[" + b",".join(lines) + b"]")  # Far faster than line by line.
    except ValueError:
        rows = map(parse_row, lines)
    return [row for row in rows if type(row) is dict and type(row.get("step")) is int]


def _thinned(rows: list[Row], points: int) -> list[Row]:
    keys = [key for key in (rows[-1] if rows else ()) if key.endswith("loss")]
    if len(rows) <= points or not keys:
        return rows if keys else []
    columns = (np.array([row.get(key, math.nan) for row in rows], float) for key in keys)
    kept = [outline(column, max(points // len(keys), 2)) for column in columns]
    return [rows[at] for at in np.unique(np.concatenate(kept))]
