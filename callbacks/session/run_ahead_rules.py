"""When a call to `fit` may run ahead of its callbacks. `run_ahead.py` is how it does."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from ..compat.callback_lists import has_begin_hook
from .run_ahead import RunAhead, RunAheadTogether

if TYPE_CHECKING:
    from .session import Session


class RunAheadRules:
    """Asks a session's loop, workers and callbacks whether executions may be held back."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def new_run_ahead(self) -> RunAhead | None:
        """Return what holds this call's executions, or None if none is ever held."""
        session = self._session
        if session.watch is None or (self._waits_for_each and session.screen is None):
            return None
        if session.call.why_cannot_steer is not None:
            return None
        shared = session.train_meter, session.watch, self._can_wait
        meet = session.cluster.size > 1 and any(each.meets_workers for each in session.members)
        if meet and not self._waits_for_each:
            run_ahead: RunAhead = RunAheadTogether(*shared, session.cluster, session.model)
        else:
            run_ahead = RunAhead(*shared)
        run_ahead.screen = session.screen
        return run_ahead

    def allow_epoch(self) -> bool:
        """Return whether the epoch that is beginning may run ahead."""
        watch, screen = self._session.watch, self._session.screen
        if watch is None or self._waits_for_each or (screen is not None and self.has_batch_hooks):
            return False
        return not watch.needs_each_execution(self._can_hold_for)

    @functools.cached_property
    def has_batch_hooks(self) -> bool:
        """Whether a callback has a hook of its own at the beginning or the end of an execution."""
        watch = self._session.watch
        return watch is not None and watch.has_batch_hooks(self._is_known_to_have_none)

    @property
    def has_begin_hooks(self) -> bool:
        """Whether a callback has a hook of its own at the beginning of an execution."""
        members = self._session.members
        return any(
            each.has_own_begin_hook if any(each is m for m in members) else has_begin_hook(each)
            for each in self._session.callbacks
            if not getattr(each, "is_idle", False)
        )

    @property
    def _waits_for_each(self) -> bool:
        """Whether the loop chooses each execution's length, or waits for each in any case."""
        cluster = self._session.cluster
        return bool(self._session.own_loop) or (cluster.size > 1 and not cluster.has_own_state)

    def _is_known_to_have_none(self, callback: Any) -> bool:
        return self._can_hold_for(callback) and not callback.has_own_begin_hook

    def _can_hold_for(self, callback: Any) -> bool:
        is_idle, members = getattr(callback, "is_idle", False), self._session.members
        return is_idle or any(callback is each and not each.has_own_end_hook for each in members)

    def _can_wait(self, executions_later: int) -> bool:
        session = self._session
        meter, screen = session.train_meter, session.screen
        held = meter.steps_held + executions_later * session.steps_per_execution
        step = session.progress.step + held
        if meter.steps_in_epoch + held >= (session.expected_steps or math.inf):
            return False
        if session.progress.outgrows_epoch(step) or (screen and not screen.can_wait(step)):
            return False
        return all(member.can_wait(step) for member in session.members)
