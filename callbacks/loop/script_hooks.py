"""Calling a script's batch end hooks after each execution, while fitrig's callbacks come later.

Most such hooks only read Keras's own values. fitrig's callbacks can then still take executions in
groups, which on a small model costs a fraction of taking each. A hook that wants more gets it, and
from then on every execution goes through the whole list.
"""

from __future__ import annotations

import math
import sys
from typing import Any, Callable, Sequence

from ..backends.logs import plain_logs
from ..compat.callback_lists import ListWatch
from ..core.executions import Logs

# A short call, or a slow step, would gain nothing.
_EXECUTIONS_OF_TRIAL, _LONGEST_SECONDS = 50, 0.05


class ScriptHooks:
    """The callbacks with a batch end hook, which must all stand before or after fitrig's.

    Attributes:
        callbacks: All of them.
        may_go_first: Whether they may be called before fitrig's callbacks have had the execution.
    """

    def __init__(self, watch: ListWatch, before: Sequence[Any], after: Sequence[Any]) -> None:
        self.callbacks = [*before, *after]
        self.may_go_first = False
        self._watch, self._before, self._after = watch, before, after
        self._trials_left: float = _EXECUTIONS_OF_TRIAL
        self._whole_logs: Logs = {}

    @classmethod
    def of(cls, watch: ListWatch, own: Sequence[Any]) -> ScriptHooks | None:
        """Return None if there is no hook, or one stands among fitrig's `own` callbacks."""
        ids = list(map(id, watch.callbacks))
        places, hooked = [ids.index(id(each)) for each in own], watch.others_with_end_hook()
        before = [each for each in hooked if ids.index(id(each)) < min(places)]
        after = [each for each in hooked if ids.index(id(each)) > max(places)]
        return cls(watch, before, after) if hooked and len(hooked) == len(before + after) else None

    def after_whole_list(self, first_logs: Logs, logs: Logs, seconds: float) -> bool:
        """See what the callbacks have made of an execution's logs. Return whether to go first."""
        self._whole_logs = logs
        if self._trials_left and any(logs.get(k) is not value for k, value in first_logs.items()):
            self._trials_left = math.inf  # Such as a correction, which the later hooks must see.
        if self._trials_left and seconds < _LONGEST_SECONDS:
            self._trials_left -= 1
            self.may_go_first = not self._trials_left
            return self.may_go_first
        return False

    def logs_of(self, step_logs: Any) -> Logs | None:
        """Wait for an execution's logs. Return None if fitrig must judge its loss at once."""
        logs = dict(sorted(plain_logs(step_logs).items()))
        return logs if math.isfinite(logs.get("loss", 0.0)) else None

    def call(self, batch: int, logs: Logs, report: Callable[[Logs], None]) -> None:
        """Call the hooks. `report` takes the execution through fitrig's callbacks, if need be."""

        def complete() -> Logs:
            self.may_go_first = False
            report(logs)
            return self._whole_logs

        original = dict(logs)
        self._watch.call_end_hooks(self._before, batch, logs)
        later = _LogsOnDemand(original, complete) if logs == original else complete()
        references = sys.getrefcount(later)
        self._watch.call_end_hooks(self._after, batch, later)
        # A hook that keeps the logs may read any of them later.
        if isinstance(later, _LogsOnDemand) and sys.getrefcount(later) > references:
            later.fill()


class _LogsOnDemand(dict):  # type: ignore[type-arg]
    """Keras's values. It gains fitrig's as soon as it is used for more than looking one up."""

    def __init__(self, logs: Logs, complete: Callable[[], Logs]) -> None:
        super().__init__(logs)
        self._complete: Callable[[], Logs] | None = complete

    def fill(self) -> None:
        complete, self._complete = self._complete, None
        if complete is not None:
            super().update(complete())

    def __bool__(self) -> bool:
        return bool(super().__len__())

    def __missing__(self, key: str) -> Any:
        if self._complete is None:
            raise KeyError(key)
        self.fill()
        return self[key]

    def __contains__(self, key: object) -> bool:
        if not super().__contains__(key):
            self.fill()
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def _filling_first(name: str) -> Callable[..., Any]:
    def method(self: _LogsOnDemand, *arguments: Any, **named: Any) -> Any:
        self.fill()
        return getattr(dict, name)(self, *arguments, **named)

    return method


for _name in vars(dict).keys() - vars(_LogsOnDemand).keys() - {"__getitem__", "__getattribute__"}:
    if isinstance(vars(dict)[_name], (type(dict.keys), type(dict.__len__))):
        setattr(_LogsOnDemand, _name, _filling_first(_name))
