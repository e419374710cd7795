"""Lets Keras's loop run ahead of the device and of fitrig's callbacks.

Normally each execution's end hook waits for the device, and then goes through every callback. Where
no callback needs that, the hook is put off. About four times a second it is then called once, for
all the executions since.
"""

from __future__ import annotations

import collections
import time
from typing import Any, Callable

from ..backends import device
from ..compat.callback_lists import ListWatch
from ..recording.calls import Call, Fetched, Group
from ..recording.meter import Meter

# Two groups may be on their way, and a signal is to be answered within a second.
_SECONDS_A_GROUP = 0.25
_LONGEST_OVERLAPPED_SECONDS = 0.5

# Is given Keras's number for an execution's last batch, and its logs.
Report = Callable[[int, Any], None]


class RunAhead:
    """Holds executions back from the callbacks, and reports them in groups.

    An execution after which a callback must act, by saving or stopping, is reported at once, after
    all that were held. So the model is then exactly at the step that the callbacks have reached.

    Args:
        meter: The training's.
        watch: The watch on the list of callbacks.
        can_wait: Returns whether the execution that has just been sent may be held.

    Attributes:
        is_late: Whether Keras's loop has gone on since the execution that is being reported.
    """

    def __init__(self, meter: Meter, watch: ListWatch, can_wait: Callable[[], bool]) -> None:
        self.is_late = False
        self._meter = meter
        self._watch = watch
        self._can_wait = can_wait
        self._calls: list[Call] = []
        self._groups: collections.deque[Group] = collections.deque()
        self._fetched: collections.deque[Fetched] = collections.deque()
        self._most_calls = 0
        meter.on_compile = self._overlap

    def begin_epoch(self, is_allowed: bool) -> None:
        """Begin with an execution that is reported at once, and shows how long they take."""
        self._most_calls = 0
        self._meter.waits = not is_allowed
        self._watch.on_execution_end = self._on_execution_end if is_allowed else None

    def catch_up(self, report: Report) -> None:
        """Report all that is held, from outside an execution's end hook."""
        self._close_group()
        self._report(report, is_current=False)

    def _on_execution_end(self, batch: int, logs: Any = None) -> None:
        report, call = self._watch.end_execution, self._meter.take_call()
        if call is None:
            self.catch_up(report)
            report(batch, logs)
            return
        call.batch, call.logs = batch, logs
        call.follows_at_once = bool(self._calls or self._groups)
        recorded = call.recorded
        # A value that is only in the logs would be lost among others, or have changed by then.
        stands_alone = call.compiled or not recorded.covers(logs)
        if self._calls and (stands_alone or self._calls[0].recorded.columns != recorded.columns):
            self._close_group()
            self._groups[-1].end_by_the_hosts_clock()
        self._calls.append(call)
        is_full = (
            len(self._calls) >= self._most_calls
            or call.returned_at - self._calls[0].returned_at > _SECONDS_A_GROUP
        )
        if self._groups and (is_full or self._groups[0].has_ended):
            self._report(report, is_current=False)
        may_overlap = device.reads_while_busy and self._most_calls > 0
        if stands_alone or (is_full and not may_overlap) or not self._can_wait():
            self._close_group()
            self._report(report, is_current=True)
        elif is_full:
            self._overlap()

    def _overlap(self) -> None:
        """Close the group, and leave it to be reported once the device has more to do."""
        if self._calls:
            self._close_group()
            self._groups[-1].watch()

    def _close_group(self) -> None:
        if self._calls:
            self._groups.append(Group(self._calls))
            self._calls = []

    def _report(self, report: Report, is_current: bool) -> None:
        """Report the closed groups. `is_current` says that the last has only just been sent."""
        while self._fetched or self._groups:
            if not self._fetched:
                self._fetch(last_apart=is_current and len(self._groups) == 1)
            fetched = self._fetched.popleft()
            self.is_late = not is_current
            self._meter.present(fetched)
            try:
                report(fetched.last.batch, fetched.last.logs)
            except BaseException:
                # Training would have ended here, had it waited. The later steps do not count.
                self._calls, self._meter.waits = [], True
                self._groups.clear()
                self._fetched.clear()
                raise
            self.is_late = False

    def _fetch(self, last_apart: bool) -> None:
        group, since, started = self._groups[0], self._meter.since, time.perf_counter()
        ended_at = group.wait()
        self._watch.leave_out(time.perf_counter() - started)
        self._fetched.extend(group.fetch(since, last_apart))
        self._groups.popleft()
        # The host's clock alone would let it send far more than the device can do in the time.
        seconds = max(ended_at - since, 1e-6) / len(group.calls)
        is_unknown = group.calls[-1].compiled or seconds > _LONGEST_OVERLAPPED_SECONDS
        self._most_calls = 0 if is_unknown else max(int(_SECONDS_A_GROUP / seconds), 1)
