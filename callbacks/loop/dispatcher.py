"""Turning Keras's hooks into calls of the `Loop`, of a callback, and of the controllers.

Each hook has three parts. The first of fitrig's callbacks to get the hook passes it to the loop,
which measures and counts. Then each callback gets its own hook, in the order of the list. Last,
`LastTurn` has the loop call the controllers.
"""

from __future__ import annotations

import types
from typing import Any, Callable

from ..backends.clusters import cluster_of
from ..compat.callback_lists import HOOKS, ListWatch
from ..compat.fit_call import calling_list
from ..compat.version import keras
from ..core.executions import Logs
from .log_keys import publish_keys
from .loop import Loop
from .members import Member

_BEGIN_HOOKS = ("on_train_begin", "on_test_begin")


class Dispatcher:
    """Takes Keras's hooks in the place of one callback.

    Attributes:
        member: The callback.
        is_idle: Whether the callback is `chief_only`, and this worker is not the chief.
    """

    def __init__(self, member: Member) -> None:
        self.member = member
        self.is_idle = False
        self._model: Any = None
        self._watch = ListWatch(None)
        self._loop: Loop | None = None
        self._leads = self._is_in_own_hook = False

    def set_model(self, model: Any) -> None:
        """Have the `CallbackList` that is setting the model, if any, call this object."""
        self._model, self._watch = model, ListWatch.of(calling_list())
        self.is_idle = self.member.callback.chief_only and not cluster_of(model).is_chief
        hooks = {name: self._hook_for(name, self._watch) for name in HOOKS}
        stand_in = (
            None
            if self.is_idle
            else types.SimpleNamespace(**hooks, stands_for=self.member.callback)
        )
        self._watch.stand_ins[id(self.member.callback)] = stand_in
        self._watch.last_turn = self._watch.last_turn or LastTurn()

    def by_hand(self, hook: str, *arguments: Any) -> None:
        """Take a hook that a loop of the user's has called on the callback itself."""
        if self._is_in_own_hook or self.is_idle:  # The former is a call to `super()`.
            return
        if not self._watch.is_calling:
            self._watch = ListWatch(None)
        arguments = (*arguments[:-1], {} if arguments[-1] is None else arguments[-1])
        getattr(self, hook)(*arguments)
        loop = self._loop
        # In a begin hook, more callbacks may be about to join.
        if loop is not None and not loop.watch.has_list and hook not in _BEGIN_HOOKS:
            callers = [each for each in loop.members if not each.overrides(hook)] or loop.members
            if callers[-1] is self.member:
                getattr(LastTurn(loop), hook)(*arguments)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._join(training=True)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        loop = self._open_loop() or self._join(training=True)
        if self._leads:
            loop.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._leads or self._loop is None:
            (self._open_loop() or self._join(training=True)).begin_execution()

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        loop = self._open_loop() or self._join(training=True)
        if self._leads:
            loop.end_execution(batch, logs)
        self.member.after_execution(loop.state.execution, logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        loop = self._open_loop() or self._join(training=True)
        if self._leads:
            loop.end_epoch(logs)
        self.member.after_epoch(logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        if loop := self._open_loop():
            loop.leave(self.member)

    def on_test_begin(self, logs: Logs | None = None) -> None:
        loop = self._open_loop()
        if loop is None or not loop.training or loop.call.has_returned:
            self._join(training=False)
            return
        if self._leads:
            loop.begin_validation()
        self.member.before_validation()

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._leads or self._loop is None:
            (self._open_loop() or self._join(training=False)).begin_test_execution()

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        loop = self._open_loop() or self._join(training=False)
        if self._leads:
            loop.end_test_execution(batch, logs)
        self.member.after_test_execution(loop.state.execution, logs)

    def on_test_end(self, logs: Logs) -> None:
        loop = self._open_loop() or self._join(training=False)
        if not loop.training:
            self.member.after_evaluation(logs)
            loop.leave(self.member)

    def _open_loop(self) -> Loop | None:
        """Return the callback's call. There is none if a user's loop left out the begin hook."""
        return self._loop if self._loop is not None and self._loop.state.is_open else None

    def _join(self, training: bool) -> Loop:
        if self._loop is not None:
            self._loop.abort(RuntimeError("The callback was given to another call."))
        loop = self._loop = Loop.for_member(self.member, self._model, training, self._watch)
        self._leads = not loop.members
        if self._watch.has_list:
            self._watch.last_turn.loop = loop
        loop.join(self.member)
        return loop

    def _hook_for(self, name: str, watch: ListWatch) -> Callable[..., None]:
        """Return fitrig's part of a hook, followed by any Keras hook of the callback's own."""
        ours: Callable[..., None] = getattr(self, name)
        callback, is_overridden = self.member.callback, self.member.overrides(name)

        def hook(*arguments: Any, **named: Any) -> None:
            self._watch = watch  # A callback may be in several lists.
            ours(*arguments, **named)
            self._is_in_own_hook = True
            try:
                getattr(callback, name)(*arguments, **named)
            finally:
                self._is_in_own_hook = False
            if name == "on_train_batch_end" and self._loop is not None:
                publish_keys(callback, self._loop.state.execution, [*arguments, *named.values()][1])

        return hook if is_overridden or name in _BEGIN_HOOKS else ours


class LastTurn(keras.callbacks.Callback):  # type: ignore[misc]
    """Gets each of Keras's hooks after every callback of a list, and passes it to the loop."""

    def __init__(self, loop: Loop | None = None) -> None:
        super().__init__()
        self.loop = loop

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if loop := self._open_loop():
            loop.after_all_began()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if loop := self._open_loop():
            loop.after_all_began_epoch()

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if loop := self._open_loop():
            loop.after_all_saw_execution(logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if loop := self._open_loop():
            loop.after_all_saw_epoch(logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        if loop := self._open_loop():
            loop.close()

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self.on_train_begin()

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        if loop := self._open_loop():
            loop.after_all_saw_test_execution(logs)

    def on_test_end(self, logs: Logs) -> None:
        if (loop := self._open_loop()) and not loop.training:
            loop.after_all_saw_evaluation(logs)
            loop.close()

    def _open_loop(self) -> Loop | None:
        return self.loop if self.loop is not None and self.loop.state.is_open else None
