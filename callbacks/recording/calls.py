"""Calls to the train function whose values are still on the device, and fetching many at once."""

from __future__ import annotations

import functools
import itertools
import threading
import time
from typing import Any, NamedTuple, Sequence

import numpy as np

from ..backends import device
from ..core.executions import Execution
from .recorder import SAMPLES, Recorded, Table


class Call:
    """One execution that has been sent to the device.

    Attributes:
        recorded: What its steps have recorded.
        returned_at: When the train function returned, which may be before the device has finished.
        compiled: Whether it compiled anything.
        tracing_seconds: The part of its time that is known to be compilation.
        input_seconds: How long it took to get its batches; None where that is not measured.
        follows_at_once: Whether it began with no wait for the execution before it.
        stands_alone: Whether it must be reported as an execution of its own.
        batch: The number that Keras gave its end hook, if that hook has been put off.
        logs: That hook's logs.
        called: The callbacks that have had that hook already.
    """

    __slots__ = (
        "batch",
        "called",
        "compiled",
        "follows_at_once",
        "input_seconds",
        "logs",
        "recorded",
        "returned_at",
        "stands_alone",
        "tracing_seconds",
    )

    def __init__(self, recorded: Recorded) -> None:
        self.recorded = recorded
        self.returned_at = time.perf_counter()
        self.compiled = self.follows_at_once = self.stands_alone = False
        self.tracing_seconds = 0.0
        self.input_seconds: float | None = None
        self.batch = 0
        self.logs: Any = None
        self.called: Sequence[Any] = ()

    def merges_with(self, other: Call) -> bool:
        """Return whether this call and the previous call can be reported as one execution."""
        is_alike = self.recorded.columns == other.recorded.columns
        return is_alike and not (self.stands_alone or other.stands_alone)


class Fetched(NamedTuple):
    """Calls in a row, as one execution with its values on the host.

    Attributes:
        ended_at: When the device finished them; None for the moment at which they are reported.
    """

    execution: Execution
    table: Table
    calls: Sequence[Call]
    ended_at: float | None


class Group:
    """Calls in a row that are fetched together."""

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
        self._ended_at: float | None = None
        self._watcher: threading.Thread | None = None

    @property
    def has_ended(self) -> bool:
        return self._ended_at is not None

    def watch(self) -> None:
        """Have a thread note when the device finishes, while more calls are sent to it."""
        self._watcher = threading.Thread(target=self._watch, name="fitrig-clock", daemon=True)
        self._watcher.start()

    def end_by_the_hosts_clock(self) -> None:
        """Date the group's end at its last call's return, since the host has been busy since."""
        self._ended_at = self.calls[-1].returned_at

    def wait(self) -> float:
        """Return when the device finished."""
        if self._watcher is not None:
            self._watcher.join()
        if self._ended_at is None:
            self._note_the_end()
        assert self._ended_at is not None
        return self._ended_at

    def cuts(self) -> set[int]:
        """Return after how many calls an execution must end.

        An execution ends at the first call whose loss is not finite, so that a run can stop there.
        """
        calls = self.calls
        cuts = {at for at in range(1, len(calls)) if not calls[at].merges_with(calls[at - 1])}
        for first, stop in _spans(cuts, len(calls)):
            columns = calls[first].recorded.columns
            losses = [at for at, (key, _) in enumerate(columns) if key == "loss"]
            is_finite = np.isfinite(self._rows(first, stop)[:, losses]).all(axis=1)
            for step in np.flatnonzero(~is_finite)[:1]:
                ends = np.cumsum([call.recorded.steps for call in calls[first:stop]])
                cuts.add(first + int(np.searchsorted(ends, step, side="right")) + 1)
        return cuts

    def fetch(self, since: float, cuts: set[int]) -> list[Fetched]:
        """Return the calls as executions that end at `cuts`, and share the time since `since`."""
        calls, ended_at = self.calls, self.wait()
        # How long the device works on after a call returns. So much of the next read is hidden.
        hidden = ended_at - calls[-1].returned_at
        compiled = max((at + 1 for at, call in enumerate(calls[:-1]) if call.compiled), default=0)
        compiled = len(calls) - 1 if calls[-1].compiled else compiled
        fetched, steps_left = [], sum(call.recorded.steps for call in calls)
        for first, stop in _spans(cuts, len(calls)):
            steps = sum(call.recorded.steps for call in calls[first:stop])
            # Time is shared by steps, except that a compilation must be charged to its own call.
            shared = since + (ended_at - since) * steps / steps_left
            since = max(since, calls[stop - 1].returned_at if stop <= compiled else shared)
            fetched.append(_merged(calls[first:stop], self._rows(first, stop), since, hidden))
            steps_left -= steps
        return fetched

    def _rows(self, first: int, stop: int) -> Any:
        """Return an array with a row for each step of some calls that record the same columns."""
        values, offsets = self._values
        width = len(self.calls[first].recorded.columns)
        return values[offsets[first] : offsets[stop]].reshape(-1, width or 1)[:, :width]

    @functools.cached_property
    def _values(self) -> tuple[Any, list[int]]:
        sizes = (call.recorded.steps * len(call.recorded.columns) for call in self.calls)
        return _joined(self.calls), [0, *itertools.accumulate(sizes)]

    def _watch(self) -> None:
        try:
            self._note_the_end()
        except Exception:  # `wait` tries again, and raises it on the training thread.
            return

    def _note_the_end(self) -> None:
        last = self.calls[-1]
        has_waited = any(map(device.wait_for, last.recorded.blocks[-1:]))
        self._ended_at = time.perf_counter() if has_waited else last.returned_at


def fetch(call: Call) -> Fetched:
    """Wait for one call, and return it."""
    rows = _joined([call]).reshape(call.recorded.steps, len(call.recorded.columns))
    return _merged([call], rows, None, 0.0)


def _joined(calls: Sequence[Call]) -> Any:
    blocks = [block for call in calls for block in call.recorded.blocks]
    return device.joined_on_host(blocks) if blocks else np.empty(0)


def _spans(cuts: set[int], length: int) -> list[tuple[int, int]]:
    edges = sorted({0, *cuts, length})
    return list(zip(edges, edges[1:]))


def _merged(calls: Sequence[Call], rows: Any, ended_at: float | None, hidden: float) -> Fetched:
    last, lengths = calls[-1], [call.recorded.steps for call in calls]
    table: Table = dict(zip(last.recorded.columns, rows.T.tolist()))
    execution = Execution(sum(lengths), table.get(SAMPLES))
    execution.lengths = lengths
    execution.compiled, execution.tracing_seconds = last.compiled, last.tracing_seconds
    waits = [
        max(call.input_seconds - hidden * call.follows_at_once, 0.0)
        for call in calls
        if call.input_seconds is not None
    ]
    execution.input_seconds = sum(waits) * len(calls) / len(waits) if waits else None
    return Fetched(execution, table, calls, ended_at)
