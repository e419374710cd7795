"""Calls to the train function whose values are still on the device, and fetching many at once."""

from __future__ import annotations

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
        batch: The number that Keras gave its end hook, if that hook has been put off.
        logs: That hook's logs.
    """

    __slots__ = (
        "batch",
        "compiled",
        "follows_at_once",
        "input_seconds",
        "logs",
        "recorded",
        "returned_at",
        "tracing_seconds",
    )

    def __init__(self, recorded: Recorded) -> None:
        self.recorded = recorded
        self.returned_at = time.perf_counter()
        self.compiled = self.follows_at_once = False
        self.tracing_seconds = 0.0
        self.input_seconds: float | None = None
        self.batch = 0
        self.logs: Any = None


class Fetched(NamedTuple):
    """Calls in a row, as one execution with its values on the host.

    Attributes:
        ended_at: When the device finished them; None for the moment at which they are reported.
    """

    execution: Execution
    table: Table
    last: Call
    ended_at: float | None


class Group:
    """Calls in a row that record the same columns, and are fetched together."""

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
        """Take it to have ended as its last call returned, since the host has been busy since."""
        self._ended_at = self.calls[-1].returned_at

    def wait(self) -> float:
        """Return when the device finished."""
        if self._watcher is not None:
            self._watcher.join()
        if self._ended_at is None:
            self._note_the_end()
        assert self._ended_at is not None
        return self._ended_at

    def fetch(self, since: float, last_apart: bool) -> list[Fetched]:
        """Return the calls as a few executions, which share the time since `since` by their steps.

        One ends at the first call with a loss that is not finite, so that a run can stop there.

        Args:
            since: When the execution before them ended.
            last_apart: Whether the last call must be an execution of its own.
        """
        calls, ended_at = self.calls, self.wait()
        rows = _rows(calls)
        ends = list(itertools.accumulate(call.recorded.steps for call in calls))
        cuts = {len(calls), len(calls) - last_apart}
        columns = calls[0].recorded.columns
        losses = [at for at, (key, _) in enumerate(columns) if key == "loss"]
        for step in np.flatnonzero(~np.isfinite(rows[:, losses]).all(axis=1))[:1]:
            cuts.add(int(np.searchsorted(ends, step, side="right")) + 1)
        # How long the device works on after a call returns. So much of the next read is hidden.
        hidden = ended_at - calls[-1].returned_at
        fetched, first, step = [], 0, 0
        for stop in sorted(cuts - {0}):
            end = ends[stop - 1]
            at = since + max(ended_at - since, 0.0) * end / ends[-1]
            fetched.append(_merged(calls[first:stop], rows[step:end], at, hidden))
            first, step = stop, end
        return fetched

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
    return _merged([call], _rows([call]), None, 0.0)


def _rows(calls: Sequence[Call]) -> Any:
    """Return an array with a row for each step."""
    width = len(calls[0].recorded.columns)
    blocks = [block for call in calls for block in call.recorded.blocks]
    return device.joined_on_host(blocks).reshape(-1, width) if blocks else np.empty((0, 0))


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
    return Fetched(execution, table, last, ended_at)
