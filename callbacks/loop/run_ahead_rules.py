"""When a call to `fit` may run ahead of its callbacks. `run_ahead.py` is how it does."""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

from ..compat.callback_lists import ListWatch
from ..core.executions import Logs
from ..core.pacing import Pacer
from ..recording.meter import Meter
from .members import Member
from .run_ahead import RunAhead, RunAheadTogether, StepJudge
from .script_hooks import ScriptHooks
from .state import LoopState

_BEGIN, _END = "on_train_batch_begin", "on_train_batch_end"


class RunAheadRules:
    """Asks a call's pacer, workers and callbacks whether executions may be held back.

    Attributes:
        judge: What sees the steps before the callbacks do. It must be set before the first epoch.
    """

    def __init__(
        self,
        state: LoopState,
        members: Sequence[Member],
        meter: Meter,
        watch: ListWatch,
        pacer: Pacer | None,
    ) -> None:
        self.judge: StepJudge | None = None
        self._state, self._members, self._meter, self._watch = state, members, meter, watch
        self._pacer = pacer
        self._script_hooks: ScriptHooks | None = None

    def new_run_ahead(self, model: Any) -> RunAhead | None:
        """Return what holds this call's executions back, or None if none is ever held."""
        if not self._watch.has_list or (self._waits_for_each and self.judge is None):
            return None
        cluster, shared = self._state.cluster, (self._meter, self._watch, self._can_wait)
        all_reduces = cluster.size > 1 and any(each.callback.all_reduces for each in self._members)
        if all_reduces and not self._waits_for_each:
            run_ahead: RunAhead = RunAheadTogether(*shared, cluster, model)
        else:
            run_ahead = RunAhead(*shared)
        run_ahead.judge = self.judge
        has_own_hooks = any(each.overrides(_END) for each in self._members)
        if self.judge is None and cluster.size == 1 and not has_own_hooks:
            own = [each.callback for each in self._members]
            self._script_hooks = run_ahead.script_hooks = ScriptHooks.of(self._watch, own)
        return run_ahead

    def begin_epoch(self, run_ahead: RunAhead | None) -> None:
        """Tell `run_ahead` whether the epoch that is beginning may run ahead."""
        if run_ahead is not None:
            has_hooks = self._has_hook(_END) if self.judge is None else self.has_batch_hooks
            has_hooks &= not (self._script_hooks and self._script_hooks.may_go_first)
            has_hooks |= self._watch.list_has_hook(_END)
            run_ahead.begin_epoch(not (self._waits_for_each or has_hooks))
        if self.judge is not None:
            self.judge.begin_epoch()

    def after_execution(self, run_ahead: RunAhead | None, logs: Logs) -> None:
        """Let the rest of the epoch run ahead, once a script's hooks are known to allow it."""
        hooks, state = self._script_hooks, self._state
        if hooks and hooks.after_whole_list(state.last_logs, logs, state.execution.seconds):
            self.begin_epoch(run_ahead)

    def may_change_model_at(self, step: int) -> bool:
        """Return whether a callback may change the model between this step and the next."""
        return self.has_batch_hooks or not self._can_all_wait(step)

    @functools.cached_property
    def has_batch_hooks(self) -> bool:
        """Whether a callback has a Keras hook at the beginning or the end of an execution."""
        return self.has_begin_hooks or self._has_hook(_END)

    @property
    def has_begin_hooks(self) -> bool:
        """Whether a callback has a Keras hook at the beginning of an execution."""
        return self._has_hook(_BEGIN)

    @property
    def _waits_for_each(self) -> bool:
        """Whether a pacer times each execution, or TensorFlow's workers wait for each anyway."""
        cluster = self._state.cluster
        return self._pacer is not None or (cluster.size > 1 and not cluster.has_own_state)

    @property
    def needs_the_list_to_begin(self) -> bool:
        """Whether an execution's begin hook must go through the list, and not just to the loop."""
        return not self._watch.has_list or self._watch.list_has_hook(_BEGIN) or self.has_begin_hooks

    def _has_hook(self, name: str) -> bool:
        return self._watch.others_have_hook(name) or any(m.overrides(name) for m in self._members)

    def _can_all_wait(self, step: int) -> bool:
        return all(callback.can_wait(step) for callback in self._that_may_not_wait)

    @functools.cached_property
    def _that_may_not_wait(self) -> list[Any]:
        """The callbacks to ask at each execution. What `can_wait` says by default never changes."""
        changing = (
            e for e in self._members if e.overrides("can_wait") or not e.callback.can_wait(0)
        )
        return [each.callback for each in changing]

    def _can_wait(self, executions_later: int) -> bool:
        state, meter = self._state, self._meter
        held = meter.steps_held + executions_later * meter.steps_per_execution
        step = state.progress.step + held
        if meter.steps_in_epoch + held >= (state.expected_steps or math.inf):
            return False
        if state.progress.outgrows_epoch(step) or (self.judge and not self.judge.can_wait(step)):
            return False
        return self._can_all_wait(step)
