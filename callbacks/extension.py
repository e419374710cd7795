"""The base classes of users' own callbacks and sinks. What they document is kept for good."""

from __future__ import annotations

import abc
import functools
from pathlib import Path
from typing import Any, Callable

from . import base
from .compat.callback_lists import HOOKS, has_own_hook
from .core.progress import ProgressView
from .session.own_keys import check_kinds, publish_keys

_OWN_HOOKS = (
    *("begin", "before_training", "after_execution"),
    *("after_validation", "after_epoch", "after_evaluation", "end"),
)
_OLD_NAMES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}


def _with_ours(name: str, theirs: Callable[..., Any] | None) -> Callable[..., None]:
    """Return a hook that does fitrig's part first, once, whether or not it calls `super()`."""

    @functools.wraps(theirs or getattr(base.Callback, name))
    def hook(self: Callback, *arguments: Any, **named: Any) -> None:
        under_way = self._under_way
        if name not in under_way:
            getattr(base.Sink if isinstance(self, base.Sink) else base.Callback, name)(
                self, *arguments, **named
            )
        self._under_way = under_way | {name}
        try:
            if theirs is not None:
                theirs(self, *arguments, **named)
            elif name in _OLD_NAMES:  # As Keras's own hook does.
                getattr(self, _OLD_NAMES[name])(*arguments, **named)
        finally:
            self._under_way = under_way
        if name not in under_way:
            self._after(name, *arguments, **named)

    return hook


class Callback(base.Callback, abc.ABC):
    """A Keras callback that sees every step. Give yours to `from_hyperparams` in `extra`.

        class Spikes(Callback):
            provides = {"spikes": "sum"}

            def after_execution(self, execution, logs):
                logs["spikes"] = [loss > 10 for loss in self.step_values("loss")]

    Beside Keras's hooks it has `begin`, `before_training`, `after_execution`, `after_validation`,
    `after_epoch`, `after_evaluation`, `on_checkpoint`, `flush` and `end`. None needs to call
    `super()`. With `get_state()` and `set_state(state)`, its state is saved in each checkpoint.

    Attributes:
        provides: The keys that it puts in the logs, or changes there. As a dict, it also says how
            each enters a row: as the "mean", the "sum" or the "last" of a window's values.
        requires: The keys that it reads. It must stand after whatever provides them.
    """

    provides_metrics = True
    _under_way: frozenset[str] = frozenset()
    _overridden: frozenset[str] = frozenset()

    def __init_subclass__(cls, **named: Any) -> None:
        super().__init_subclass__(**named)
        for name in (*HOOKS, *_OWN_HOOKS) if cls.__module__ != __name__ else ():
            theirs = getattr(cls, name)  # It may come from a mixin.
            if not hasattr(theirs, "does_our_part"):
                cls._overridden |= {name}
                _set_hook(cls, name, theirs)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """Count fitrig's own callbacks and sinks as these too."""
        inner = getattr(base, cls.__name__) if cls.__module__ == __name__ else None
        return True if inner in other.__mro__ else NotImplemented

    @property
    def progress(self) -> ProgressView:
        """The `step`, the `epoch` and the `seconds` of training that the callbacks have reached."""
        progress = self.session.progress
        return ProgressView(progress.step, progress.epoch, progress.seconds)

    def step_values(self, key: str) -> tuple[float | None, ...]:
        """Return the value of a key, such as `loss` or `lr`, in each step of the latest execution.

        It is empty for a key that is known only for the execution as a whole.
        """
        execution = self.session.execution
        values = execution.readings[key].per_step() if key in execution.readings else ()
        return tuple(values) if len(values) == execution.steps else ()

    def can_wait(self, step: int) -> bool:
        """Return whether `after_execution` may come late, and once for several executions.

        By default it may not, so the model is always at `progress.step`. A callback that does not
        read the model can return True, and then costs training almost no time.
        """
        return "after_execution" not in self._overridden

    def on_checkpoint(self, path: Path) -> None:
        """A checkpoint is whole on the local disk. Any Keras callback may have this hook."""

    @property
    def has_own_begin_hook(self) -> bool:
        return not self.is_idle and self._has_own("on_train_batch_begin")

    @property
    def has_own_end_hook(self) -> bool:
        return self._has_own("on_train_batch_end")

    def _has_own(self, hook: str) -> bool:
        is_own = hook in {*self._overridden, *vars(self)}
        return is_own or has_own_hook(self, base.Callback, _OLD_NAMES[hook])

    def _after(self, hook: str, first: Any = None, logs: Any = None, **named: Any) -> None:
        if hook == "begin":
            check_kinds(self)
        elif hook in ("after_execution", "on_train_batch_end") and logs:
            publish_keys(self, self.session.execution, logs)


class Sink(Callback, base.Sink):
    """Gets a row for each window, one for what is left at the end, and one for each validation.

        class Printer(Sink):
            def write(self, rows):
                for row in rows:
                    print(row.as_dict())

    It is also a `Callback`. With several workers, one that is passed in `extra` works on the first.

    Args:
        log_period: Steps in a window, or a period such as `"1ep"` or `"30s"`. With 0, training
            gives no rows.

    Attributes:
        evaluation_prefix: What to put before the keys of a call to `evaluate`.
    """

    def get_state(self) -> Any:
        """Return what a resume should give to `set_state`. The window is saved apart from it."""
        return None

    def set_state(self, state: Any) -> None:
        """Take what `get_state` returned at the checkpoint."""

    @property
    def more_state(self) -> Any:
        return None if self.is_idle else self._cutter.window


def _set_hook(kind: type, name: str, theirs: Callable[..., Any] | None) -> None:
    hook: Any = _with_ours(name, theirs)
    hook.does_our_part = True
    setattr(kind, name, hook)


for _name in (*HOOKS, *_OWN_HOOKS):
    _set_hook(Callback, _name, None)
