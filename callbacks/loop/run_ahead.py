"""Lets Keras's loop run ahead of the device and of fitrig's callbacks.

Normally each execution's end hook waits for the device, and then goes through every callback. Where
no callback needs that, the hook is put off. About four times a second it is then called once, for
all the executions since.
"""

from __future__ import annotations

import collections
import functools
import time
from typing import Any, Callable, NamedTuple, Protocol

from ..backends import device
from ..compat.callback_lists import ListWatch
from ..core.cluster import Cluster
from ..recording.calls import Call, Fetched, Group
from ..recording.meter import Meter
from .script_hooks import ScriptHooks

# Two groups may be on their way, and a signal is to be answered within a second.
_SECONDS_A_GROUP = 0.25
_LONGEST_OVERLAPPED_SECONDS = 0.5
# Many workers all-reduce less often, but in time to save before a launcher's SIGKILL.
_SECONDS_BETWEEN_REPORTS, _MOST_SECONDS_BETWEEN_REPORTS = 0.6, 10.0
_SUMS_A_REPORT, _SHARE_IN_SUMS = 5, 0.02

# Is given Keras's number for an execution's last batch, and its logs.
Report = Callable[[int, Any], None]


class Redone(NamedTuple):
    """The unreported calls, once a step has been taken back and they have been run again.

    Attributes:
        calls: The calls that still have batches. With one batch fewer, the last may have none.
        seconds: How long running them again took.
        then: If training ends here, what to do once the calls have been reported.
    """

    calls: list[Call]
    seconds: float
    then: Callable[[], None] | None


class StepJudge(Protocol):
    """Sees steps before the callbacks do, and may take one back. `rollback.py` has the details."""

    def begin_epoch(self) -> None: ...

    def can_wait(self, step: int) -> bool: ...

    def check(self, fetched: Fetched, unreported: Callable[[], list[Call]]) -> Redone | None: ...


class RunAhead:
    """Holds executions back from the callbacks, and reports them in groups.

    An execution after which a callback must act, by saving or stopping, is reported at once, after
    all that were held. So the model is then exactly at the step that the callbacks have reached.

    Args:
        meter: The training's.
        watch: The watch on the list of callbacks.
        can_wait: Returns whether the latest execution, or one so many later, may be held.

    Attributes:
        is_late: Whether Keras's loop has gone on since the execution that is being reported.
        judge: What checks each execution before it is reported, if anything.
        script_hooks: The batch end hooks that each execution must get at once, if any.
    """

    def __init__(self, meter: Meter, watch: ListWatch, can_wait: Callable[[int], bool]) -> None:
        self.is_late = self._is_allowed = False
        self.judge: StepJudge | None = None
        self.script_hooks: ScriptHooks | None = None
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
        self._most_calls, self._is_allowed = 0, is_allowed
        self._meter.waits = not is_allowed and self.judge is None
        self._watch.on_execution_end = None if self._meter.waits else self._on_execution_end

    def catch_up(self, report: Report) -> None:
        """Report all that is held, from outside an execution's end hook."""
        self._close_group()
        self._report(report, is_current=False)

    def _on_execution_end(self, batch: int, logs: Any = None) -> None:
        report, call = self._watch.end_execution, self._take_call(batch, logs)
        if call is None:
            return
        hooks, own_logs = self.script_hooks, None
        if hooks is not None and not call.stands_alone:
            started, own_logs = time.perf_counter(), hooks.logs_of(logs)
            self._watch.leave_out(time.perf_counter() - started)
            call.stands_alone = own_logs is None
        if self._calls and not call.merges_with(self._calls[-1]):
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
        if call.stands_alone or (is_full and not may_overlap) or not self._can_wait(0):
            self._close_group()
            self._report(report, is_current=True)
            return
        if hooks is not None and own_logs is not None:
            call.called = hooks.callbacks
            hooks.call(batch, own_logs, functools.partial(self._report_for_a_hook, call))
        if is_full:
            self._overlap()

    def _report_for_a_hook(self, call: Call, logs: Any) -> None:
        """Report all that is held, of which the latest call by itself, and hold nothing more."""
        call.logs, call.stands_alone = logs, True
        self.catch_up(self._watch.end_execution)
        self.begin_epoch(is_allowed=False)

    def _take_call(self, batch: int, logs: Any) -> Call | None:
        """Return the execution that has just been sent. One that was not recorded is reported."""
        call = self._meter.take_call()
        if call is None:
            self.catch_up(self._watch.end_execution)
            self._watch.end_execution(batch, logs)
            return None
        call.batch, call.logs = batch, logs
        call.follows_at_once = bool(self._calls or self._groups)
        # A value that is only in the logs would be lost among others, or have changed by then.
        call.stands_alone = call.compiled or not call.recorded.covers(logs)
        return call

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
        then = None
        while self._fetched or self._groups:
            if not self._fetched:
                self._fetch(last_apart=is_current and len(self._groups) == 1)
            if redone := self.judge and self.judge.check(self._fetched[0], self._unreported):
                then, is_current = redone.then, is_current or redone.then is not None
                self._start_over(redone)
                continue
            fetched = self._fetched.popleft()
            self.is_late = not is_current
            self._meter.present(fetched)
            try:
                with self._watch.passing_over(fetched.calls[-1].called):
                    report(fetched.calls[-1].batch, fetched.calls[-1].logs)
            except BaseException:
                # Training would have ended here, had it waited. The later steps do not count.
                self._calls, self._meter.waits = [], True
                self._groups.clear()
                self._fetched.clear()
                raise
            self.is_late = False
        if then is not None:
            then()

    def _unreported(self) -> list[Call]:
        held: list[Fetched | Group] = [*self._fetched, *self._groups]
        return [call for each in held for call in each.calls] + self._calls

    def _start_over(self, redone: Redone) -> None:
        """Hold the calls that have been run again. That time is not counted as training."""
        closed = len(self._unreported()) - (0 if redone.then else len(self._calls))
        self._fetched.clear()
        self._groups.clear()
        self._calls = redone.calls[:closed]
        self._close_group()
        self._calls = redone.calls[closed:]
        for call in redone.calls:
            call.returned_at += redone.seconds
        self._meter.leave_out(redone.seconds)
        self._watch.leave_out(redone.seconds)

    def _fetch(self, last_apart: bool) -> None:
        group, since, started = self._groups[0], self._meter.since, time.perf_counter()
        ended_at = group.wait()
        self._watch.leave_out(time.perf_counter() - started)
        cuts = self._agreed(group.cuts() | {len(group.calls) - last_apart}, len(group.calls))
        self._fetched.extend(group.fetch(since, cuts))
        self._groups.popleft()
        # The host's clock alone would let it send far more than the device can do in the time.
        seconds = max(ended_at - since, 1e-6) / len(group.calls)
        may_group = self._is_allowed and not group.calls[-1].stands_alone
        self._most_calls = self._calls_a_group(seconds) if may_group else 0

    def _agreed(self, cuts: set[int], calls: int) -> set[int]:
        return cuts

    def _calls_a_group(self, seconds: float) -> int:
        """Return how many executions of this length to group; 0 to wait for each at once."""
        return 0 if seconds > _LONGEST_OVERLAPPED_SECONDS else int(_SECONDS_A_GROUP / seconds) or 1


class RunAheadTogether(RunAhead):
    """`RunAhead` for workers that all-reduce at each report, and so must group executions alike.

    After each report they agree on how many executions to hold. In between, none of them looks at a
    clock or a signal, or waits for another outside the steps.
    """

    def __init__(
        self,
        meter: Meter,
        watch: ListWatch,
        can_wait: Callable[[int], bool],
        cluster: Cluster,
        model: Any,
    ) -> None:
        super().__init__(meter, watch, can_wait)
        self._cluster = cluster
        self._model = model
        self._is_stopped = False
        meter.on_compile = None

    def begin_epoch(self, is_allowed: bool) -> None:
        super().begin_epoch(not self._cluster.sum([not is_allowed])[0])

    def catch_up(self, report: Report) -> None:
        self._release_stop()
        super().catch_up(report)

    def _on_execution_end(self, batch: int, logs: Any = None) -> None:
        call = self._take_call(batch, logs)
        if call is None:
            return
        self._calls.append(call)
        if len(self._calls) < self._most_calls:
            if self._model.stop_training:  # This worker would leave the loop alone.
                self._is_stopped, self._model.stop_training = True, False
            return
        self._release_stop()
        self._close_group()
        self._report(self._watch.end_execution, is_current=True)
        self._most_calls = int(min(self._cluster.sum(self._cluster.in_own_place(self._plan()))))

    def _release_stop(self) -> None:
        if self._is_stopped:
            self._is_stopped, self._model.stop_training = False, True

    def _plan(self) -> int:
        """Return the number of the first of the coming executions that cannot wait."""
        low, high = 1, max(self._most_calls, 1)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self._can_wait(middle) else (low, middle)
        return low

    def _agreed(self, cuts: set[int], calls: int) -> set[int]:
        if calls == 1:
            return cuts
        votes = self._cluster.sum([at in cuts for at in range(calls + 1)])
        return {at for at, count in enumerate(votes) if count}

    def _calls_a_group(self, seconds: float) -> int:
        # A sum takes longer the more workers there are. The quickest had no wait for a late one.
        in_sums = _SUMS_A_REPORT * self._cluster.quickest_sum_seconds
        between = max(_SECONDS_BETWEEN_REPORTS, in_sums / _SHARE_IN_SUMS)
        return int(min(between, _MOST_SECONDS_BETWEEN_REPORTS) / seconds)
