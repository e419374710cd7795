"""Watches the `CallbackList` through which Keras calls the hooks.

Keras tells a callback neither who its neighbours are nor that one of them has raised, and
`on_train_end` does not run after an exception. The list knows both, and lasts for one call.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, Iterator, Sequence

from ..core.executions import is_among
from .patches import Patches
from .version import keras

HOOKS = (
    "on_train_begin",
    "on_train_end",
    "on_epoch_begin",
    "on_epoch_end",
    "on_train_batch_begin",
    "on_train_batch_end",
    "on_test_begin",
    "on_test_end",
    "on_test_batch_begin",
    "on_test_batch_end",
)


# Keras's own batch hooks call these.
_OLD_NAMES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}


class ListWatch:
    """Times the hooks of one list, reports their exceptions, and keeps its progress bar short.

    Args:
        callback_list: Keras's list; or None where hooks are called by hand, and nothing is known.

    Attributes:
        stand_ins: By a callback's id, the object that gets the hooks in the callback's place. With
            None, nothing gets them.
        last_turn: The object that gets each hook after all the callbacks.
        after_each: Called with each callback or stand-in, after any hook but an execution's begin.
        before_epoch_end: Called with an epoch's logs, before any callback gets them.
        on_error: Called with an exception that is leaving a hook.
        on_execution_begin: If set, it is all that a training execution's begin hook calls.
        on_execution_end: If set, it gets the end hook of each training execution in the callbacks'
            place, and passes the hook on with `end_execution`.
        failed_hook: The name of the hook that an exception has left, if any.
        is_calling: Whether the list is calling a hook.
        is_nested: Whether hooks are being called from within a hook; see `nested`.
        hidden_keys: Keys of the logs that Keras's progress bar is not shown.
        seconds: Time spent in the hooks of training's epochs and batches, once they return.
        is_timing: Whether one of those hooks is under way.
        step_logs: What the train function last returned, before any callback changed it.
        epoch_keys: The keys that the latest epoch's logs had before any callback saw them.
        hooks_called: How many hooks have begun.
        execution_seconds: Time spent in training's executions, and in waiting for their values.
        gap_seconds: Time between the end of the previous hook and the start of the latest hook.
    """

    @classmethod
    def of(cls, callback_list: Any) -> ListWatch:
        """Return a list's one watch."""
        return getattr(callback_list, "__dict__", {}).get("_fitrig_watch") or cls(callback_list)

    def __init__(self, callback_list: Any) -> None:
        self.has_list = callback_list is not None
        self.stand_ins: dict[int, Any] = {}
        self.last_turn: Any = None
        self.after_each: Callable[[Any], None] | None = None
        self.before_epoch_end: Callable[[Any], None] | None = None
        self.on_error: Callable[[BaseException], None] | None = None
        self.on_execution_begin: Callable[[], None] | None = None
        self.on_execution_end: Callable[..., None] | None = None
        self.failed_hook: str | None = None
        self.is_nested = self.is_timing = self._may_stop = False
        self.hidden_keys: set[str] = set()
        self.seconds = self.gap_seconds = self.execution_seconds = 0.0
        self.hooks_called = 0
        self.step_logs: Any = None
        self.epoch_keys: set[str] = set()
        self._left_at, self._left_out = time.perf_counter(), 0.0
        self._list = callback_list
        self._set_aside: list[Any] | None = None
        if callback_list is None:
            return
        self._end_hook = callback_list.on_train_batch_end
        # Keras looks for batch hooks only in a list or a tuple, and else calls them on a thread.
        callback_list._async_train = callback_list._async_test = False
        callback_list._fitrig_watch = self
        for name in HOOKS:
            setattr(callback_list, name, self._guarded(name, getattr(callback_list, name)))
        if (bar := self._progress_bar) is not None:
            for name in ("on_train_batch_end", "on_test_batch_end", "on_epoch_end", "on_test_end"):
                setattr(bar, name, self._filtered(getattr(type(bar), name).__get__(bar)))

    @property
    def callbacks(self) -> list[Any]:
        return list(self._set_aside or self._list.callbacks) if self.has_list else []

    @property
    def is_calling(self) -> bool:
        return self._set_aside is not None

    @property
    def draws_progress_bar(self) -> bool:
        return getattr(self._progress_bar, "verbose", 0) == 1

    def others_have_hook(self, name: str) -> bool:
        """Return whether a callback that has no stand-in needs a batch hook at each execution."""
        if name == "on_train_batch_end":
            return bool(self.others_with_end_hook())
        others = (each for each in self.callbacks if id(each) not in self.stand_ins)
        return any(has_own_hook(each, keras.callbacks.Callback, name) for each in others)

    def others_with_end_hook(self) -> list[Any]:
        others = (each for each in self.callbacks if id(each) not in self.stand_ins)
        return [each for each in others if _has_end_hook(each, self._progress_bar)]

    def list_has_hook(self, name: str) -> bool:
        """Return whether the list is of a subclass that needs a batch hook at each execution."""
        return _overrides(type(self._list), keras.callbacks.CallbackList, name)

    def end_execution(self, batch: int, logs: Any) -> None:
        """Take an execution's end hook through the callbacks."""
        self._call(self._end_hook, batch, logs)

    def call_end_hooks(self, callbacks: Sequence[Any], batch: int, logs: Any) -> None:
        """Give an execution's end hook to only these callbacks, which have no stand-ins."""
        for callback in callbacks:
            callback.on_train_batch_end(batch, logs=logs)
            if self.after_each is not None:
                self.after_each(callback)

    @contextlib.contextmanager
    def passing_over(self, callbacks: Sequence[Any]) -> Iterator[None]:
        """Keep the hooks in a block from callbacks that have had them already."""
        self.stand_ins.update(dict.fromkeys(map(id, callbacks)))
        try:
            yield
        finally:
            for callback in callbacks:
                self.stand_ins.pop(id(callback), None)

    def leave_out(self, seconds: float) -> None:
        """Count some time in the present hook as the execution's, and not as the callbacks'."""
        self._left_out += seconds
        self.execution_seconds += seconds

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Let a block inside a hook call the list's hooks. Its time is not the callbacks'.

        After an exception in the block, `is_nested` stays true.
        """
        self.is_nested, left_out, started = True, self._left_out, time.perf_counter()
        yield
        self.is_nested, self._left_out = False, left_out + time.perf_counter() - started

    def hide_progress_bar(self) -> None:
        if (bar := self._progress_bar) is not None:
            bar.verbose = 0

    def replace_hook(self, name: str, hook: Callable[..., None], patches: Patches) -> None:
        """Have Keras call `hook`, and none of the callbacks, until the patches are undone."""
        patches.set(self._list, name, hook)

    @property
    def _progress_bar(self) -> Any:
        bars = (each for each in self.callbacks if isinstance(each, keras.callbacks.ProgbarLogger))
        return next(bars, None)

    def _call(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call the list's own hook, while the list holds the stand-ins and the last turn."""
        if self._set_aside is not None:
            return hook(*args, **kwargs)
        callbacks = self._set_aside = self._list.callbacks
        called = (*(self.stand_ins.get(id(each), each) for each in callbacks), self.last_turn)
        self._list.callbacks = [each for each in called if each is not None]
        if self.after_each is not None and self._may_stop:
            self._list.callbacks = _Called(self._list.callbacks, self.after_each)
        try:
            return hook(*args, **kwargs)
        finally:
            self._list.callbacks, self._set_aside = callbacks, None

    def _guarded(self, name: str, hook: Callable[..., None]) -> Callable[..., None]:
        timed = name.startswith(("on_epoch", "on_train_batch"))
        ends_execution = name == "on_train_batch_end"
        may_stop = name != "on_train_batch_begin"  # That hook comes too often to be followed.

        def guarded(*args: Any, **kwargs: Any) -> None:
            entered, self._left_out = time.perf_counter(), 0.0
            self.gap_seconds = entered - self._left_at
            self.hooks_called, self._may_stop = self.hooks_called + 1, may_stop
            if ends_execution:
                self.execution_seconds += self.gap_seconds
                self.step_logs = args[1] if len(args) > 1 else kwargs.get("logs")
            was_timing, self.is_timing = self.is_timing, self.is_timing or timed
            try:
                if name == "on_epoch_end":
                    logs = args[1] if len(args) > 1 else kwargs.get("logs")
                    if self.before_epoch_end is not None:
                        self.before_epoch_end(logs)
                    self.epoch_keys = _flat_keys(logs)
                if ends_execution and self.on_execution_end is not None:
                    self.on_execution_end(*args, **kwargs)
                elif not may_stop and self.on_execution_begin is not None:
                    self.on_execution_begin()
                else:
                    self._call(hook, *args, **kwargs)
            except BaseException as error:
                self.failed_hook = name
                if self.on_error is not None:
                    self.on_error(error)
                raise
            finally:
                self.is_timing = was_timing
            self._left_at = time.perf_counter()
            if timed:
                self.seconds += self._left_at - entered - self._left_out

        return guarded

    def _filtered(self, hook: Callable[..., None]) -> Callable[..., None]:
        # A bar wider than the terminal wraps, and then leaves a line behind at every update.
        def shown(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            return {key: item for key, item in value.items() if not is_among(key, self.hidden_keys)}

        def filtered(*args: Any, **kwargs: Any) -> None:
            hook(*map(shown, args), **{name: shown(value) for name, value in kwargs.items()})

        return filtered


class _Called(list):  # type: ignore[type-arg]
    """The callbacks that Keras is going through."""

    def __init__(self, callbacks: list[Any], after_each: Callable[[Any], None]) -> None:
        super().__init__(callbacks)
        self._after_each = after_each

    def __iter__(self) -> Iterator[Any]:
        for each in super().__iter__():
            yield each
            self._after_each(each)


def _flat_keys(logs: Any) -> set[str]:
    """Return the keys that callbacks will see: Keras lifts those of an inner dict to the top."""
    parts = (_flat_keys(v) if isinstance(v, dict) else {k} for k, v in (logs or {}).items())
    return set().union(*parts)


def has_own_hook(callback: Any, base: type, name: str) -> bool:
    """Return whether a callback has another hook than `base` gives it, under either name."""
    names = {name, _OLD_NAMES.get(name, name)}
    return any(each in vars(callback) or _overrides(type(callback), base, each) for each in names)


def _overrides(kind: type, base: type, name: str) -> bool:
    return getattr(kind, name, None) is not getattr(base, name)


def _has_end_hook(callback: Any, progress_bar: Any) -> bool:
    stock = keras.callbacks
    if callback is progress_bar and type(callback) is stock.ProgbarLogger:
        return False  # It shows the latest logs, and those only now and then.
    if type(callback) is stock.ModelCheckpoint and callback.save_freq == "epoch":
        return False
    return has_own_hook(callback, stock.Callback, "on_train_batch_end")
