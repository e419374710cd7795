"""One call to `fit` or `evaluate`, shared by the fitrig callbacks that take part in it."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Iterator

from ..backends import device
from ..backends.logs import epoch_numbers, plain_logs
from ..compat import optimizers, poplar
from ..compat.callback_lists import ListWatch
from ..compat.fit_call import FitCall
from ..compat.fit_loop import after_each_loop
from ..compat.input_errors import InputErrors
from ..compat.patches import Patches
from ..compat.version import BACKEND, IS_KERAS_2, steps_per_execution
from ..core.closing import close_all
from ..core.executions import Execution, Logs
from ..core.messages import Notices
from ..core.output import tolerating_lost_output
from ..core.pacing import PACER, Pacer
from ..recording.layer_norms import LAYER_STATS
from ..recording.meter import Meter
from ..recording.taps import LayerTap
from . import open_loops
from .log_keys import LogKeys, check_order
from .members import Member, SinkMember
from .run_ahead import RunAhead
from .run_ahead_rules import RunAheadRules
from .state import LoopState, progress_of
from .time_spent import TimeSpent
from .view import LoopView


class Loop:
    """Measures each execution once for all callbacks, and calls the controllers after them.

    `dispatcher.py` calls these methods from Keras's hooks.

    Attributes:
        model: The model. Unlike a callback's `model`, reading it does not copy JAX's state back.
        training: Whether this is a call to `fit`.
        call: What Keras was given, and whether its loop can be steered.
        watch: Times the hooks of the `CallbackList`, and reports their exceptions.
        pacer: What chooses each execution's length, if `steps_per_execution` does not.
        state: The epoch and the step that the callbacks have reached.
        members: The call's callbacks that are fitrig's, controllers included.
        rules: Say when training may run ahead of the callbacks.
        has_finished: Whether the call has reached its end, whatever has been raised since.
    """

    @classmethod
    def for_member(cls, member: Member, model: Any, training: bool, watch: ListWatch) -> Loop:
        """Return the call that is now beginning. The first member to ask makes it."""
        for loop in open_loops.of_model(model):
            if loop._admits(member, training):
                return loop  # type: ignore[no-any-return]
        open_loops.end_abandoned()
        poplar.refuse_asynchronous_callbacks(model)
        check_order(watch.callbacks)
        return cls(model, member.callback.params or {}, training, watch)

    def __init__(self, model: Any, params: Any, training: bool, watch: ListWatch) -> None:
        self.model, self.params, self.training, self.watch = model, params, training, watch
        self.call = FitCall()
        self.pacer: Pacer | None = params.get(PACER)
        self.has_finished = False
        self.notices, self.keys, self.time_spent = Notices(), LogKeys(watch), TimeSpent(watch)
        self.progress, fused = progress_of(model), steps_per_execution(model)
        most = self.pacer.most if self.pacer else fused
        self.train_meter = Meter(model, True, most, self.progress, self.abort)
        self.test_meter = Meter(model, False, fused, self.progress, self.abort)
        self._meter = self.train_meter if training else self.test_meter
        self._meter.samples_per_step = poplar.samples_per_step(model, self.call)
        skips_shorten = self.pacer is not None or not self.call.steps_per_epoch
        self.state = LoopState(model, params, self.progress, self.train_meter, watch, skips_shorten)
        self.members: list[Member] = []
        self.rules = RunAheadRules(self.state, self.members, self.train_meter, watch, self.pacer)
        self._controllers: list[Any] = []
        self._sinks: list[SinkMember] = []
        self._run_ahead: RunAhead | None = None
        self._have_all_begun = self._is_under_way = self._is_first_epoch = self._is_ending = False
        self._validated_until = 0.0
        if training:
            self.progress.begin_fit(self.state.expected_steps)
        else:
            self.test_meter.begin_epoch(self.state.expected_steps)
            if self.pacer is not None:
                self.test_meter.do_not_record("a sweep runs its steps in a way of its own")
        self._until_close = contextlib.ExitStack()
        self._until_close.callback(self.call.release)
        self._until_close.enter_context(tolerating_lost_output())
        if watch.has_list:
            watch.on_error = self.abort
            watch.after_each = self.state.note_any_stop if training else None
            errors = InputErrors(model, self.call, self.abort, device.end_of_data)
            self._until_close.callback(errors.close)
        open_loops.add(self)

    @property
    def synced_model(self) -> Any:
        """The model as Keras gives it to callbacks: on JAX, with the latest step's values."""
        return self.members[0].callback.model

    @property
    def is_behind(self) -> bool:
        """Whether training has gone past the callbacks' step, which then cannot be saved."""
        is_late = self._run_ahead is not None and self._run_ahead.is_late
        return is_late or self.train_meter.steps_held > 0

    @property
    def callbacks(self) -> list[Any]:
        """All the callbacks of the call, or only fitrig's if hooks are being called by hand."""
        return self.watch.callbacks or [member.callback for member in self.members]

    # What controllers may ask for.

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Do not count a block's time as part of the next execution."""
        started = time.perf_counter()
        yield
        self.train_meter.leave_out(time.perf_counter() - started)

    def tell_members(self, hook: str, *arguments: Any) -> None:
        """Call a hook that Keras knows nothing of, such as `flush`, on fitrig's callbacks."""
        for member in self.members:
            getattr(member.callback, hook)(*arguments)

    def report_validation(self, logs: Logs) -> None:
        """Give the callbacks the results of a validation inside an epoch."""
        for member in self.members:
            member.after_validation(logs)
        self.state.validated = epoch_numbers(logs)

    def catch_up(self) -> None:
        """Take the executions that have been held back through the callbacks."""
        if self._run_ahead is not None:
            self._run_ahead.catch_up(self.watch.end_execution)

    def report_the_rest(self) -> None:
        """Give fitrig's callbacks the executions for which Keras will call no end hook."""

        def report(batch: int, logs: Logs) -> None:
            logs = dict(sorted(plain_logs(logs).items()))
            self.end_execution(batch, logs)
            self._tell_of_execution(logs)

        # After an exception, the other workers would not join the all-reduce of what was held.
        if self._run_ahead is not None and (self.state.is_open or self.state.cluster.size == 1):
            self._run_ahead.catch_up(report)
        logs: Logs = {}
        if execution := self.train_meter.unreported(logs):
            self._count(execution)
            self._tell_of_execution(logs)

    # The first part of each hook, before fitrig's callbacks get the hook.

    def join(self, member: Member) -> None:
        callback, listed = member.callback, self.watch.callbacks
        before = next((a for a, b in zip(listed, listed[1:]) if b is callback), None)
        neighbour = next((each for each in self.members if each.callback is before), None)
        self.members.append(member)
        self._sinks += [member] if isinstance(member, SinkMember) else []
        self.keys.declare(callback)
        self._provide_for(callback)
        member.begin(self._view_for(member), neighbour)
        if member.is_controller:
            self._controllers.append(callback)
            callback.before_begin(self)
        if self.training and self.model is not None:  # The callback has accepted the model.
            member.last_trained = self.progress

    def begin_epoch(self, epoch: int) -> None:
        self.after_all_began()  # Hooks that are called by hand show only now that all have begun.
        is_first, skips_epochs = not self._is_under_way, epoch > self.state.first_epoch_expected
        self._is_under_way = True
        self.state.begin_epoch(epoch)
        if is_first:
            self._prepare_to_run_ahead()
        self.rules.begin_epoch(self._run_ahead)
        is_direct = not (IS_KERAS_2 or self.rules.needs_the_list_to_begin)
        self.watch.on_execution_begin = self.begin_execution if is_direct else None
        if is_first and skips_epochs:
            taken = optimizers.steps_taken(getattr(self.model, "optimizer", None))
            self.progress.skip_to_epoch(epoch, steps_if_unknown=taken)
        self._is_first_epoch = is_first
        for member in self.members if is_first else ():
            member.before_training()

    def begin_execution(self) -> None:
        if not self._is_under_way:
            self._begin_without_the_hook()
        # On PyTorch, Keras reads the batches itself, between one execution's hooks and the next's.
        is_timed = BACKEND == "torch" and self.watch.has_list
        self.train_meter.begin_execution(self.watch.gap_seconds if is_timed else None)

    def end_execution(self, batch: int, logs: Logs) -> None:
        if not self._is_under_way:
            self._begin_without_the_hook()
        execution = self.train_meter.end_execution(batch, logs)
        self.state.last_logs = dict(logs)
        self._count(execution)

    def end_epoch(self, logs: Logs) -> None:
        self.report_the_rest()
        self.keys.of_epoch = self.watch.epoch_keys or set(self.state.last_logs)
        self.state.end_epoch(logs)

    def begin_validation(self) -> None:
        self.report_the_rest()
        self._validated_until = time.perf_counter()
        self.test_meter.begin_epoch(None)
        for controller in self._controllers:
            controller.before_validation()

    def begin_test_execution(self) -> None:
        self._is_under_way |= not self.training
        self.test_meter.begin_execution()

    def end_test_execution(self, batch: int, logs: Logs) -> None:
        self._is_under_way |= not self.training
        self.state.execution = self.test_meter.end_execution(batch, logs)
        before, self._validated_until = self._validated_until, time.perf_counter()
        if self.training:
            self.time_spent.add("validation", self._validated_until - before)

    def leave(self, member: Member) -> None:
        """End one callback's part in a call that has had no exception."""
        self._before_end(None)
        member.end(None)

    # The last part of each hook, once every callback has had the hook.

    def after_all_began(self) -> None:
        if not self._have_all_begun:
            self._have_all_begun = True
            for controller in self._controllers:
                controller.begin()

    def after_all_began_epoch(self) -> None:
        for controller in self._controllers if self._is_first_epoch else ():
            controller.before_training()

    def after_all_saw_execution(self, logs: Logs) -> None:
        for sink in self._sinks:
            sink.warn_of_late_keys(logs)
        execution = self.state.execution
        self.rules.after_execution(self._run_ahead, logs)
        for controller in self._controllers:
            controller.after_execution(execution, logs)

    def after_all_saw_test_execution(self, logs: Logs) -> None:
        for controller in self._controllers:
            controller.after_test_execution(self.state.execution, logs)

    def after_all_saw_epoch(self, logs: Logs) -> None:
        for sink in self._sinks:  # The epoch's checkpoint must find all the epoch's rows written.
            sink.write_epoch_row(logs)
        for controller in self._controllers:
            controller.after_epoch(logs)

    def after_all_saw_evaluation(self, logs: Logs) -> None:
        for controller in self._controllers:
            controller.after_evaluation(logs)

    def close(self) -> None:
        """End a call that has had no exception."""
        self.has_finished = True
        self._close(None)

    def abort(self, error: BaseException) -> None:
        """End the call after an exception, which stays the one that the user sees."""
        if self.state.is_open:
            self.state.is_open = False
            if self._run_ahead is not None:
                self._run_ahead.judge = None
            close_all(
                error, lambda _: self.report_the_rest(), lambda _: self.test_meter.unreported({})
            )
            self._close(error)

    def _close(self, error: BaseException | None) -> None:
        try:
            close_all(
                error,
                self._before_end,
                *(member.end for member in self.members),
                *(controller.end for controller in reversed(self._controllers)),
            )
        finally:
            self.state.is_open, self.watch.on_execution_begin = False, None
            self._until_close.close()
            open_loops.discard(self)

    def _before_end(self, error: BaseException | None) -> None:
        if not self._is_ending:
            self._is_ending = True
            close_all(error, *(controller.before_end for controller in self._controllers))

    def _admits(self, member: Member, training: bool) -> bool:
        return (
            (member.callback.params or {}) == self.params  # By hand, each may have its own dict.
            and training == self.training
            and self.call.thread == threading.get_ident()
            and not self._is_under_way
            and member not in self.members
        )

    def _provide_for(self, callback: Any) -> None:
        needs = callback.needs_of_loop(self.training)
        self.train_meter.extras.update(needs.records)
        self.test_meter.extras.update(e for e in needs.records if isinstance(e, LayerTap))
        if needs.layer_steps is not None:
            self.train_meter.extras.add(LAYER_STATS)
            self.train_meter.layer_steps = needs.layer_steps
        self.state.evaluated = needs.evaluated or self.state.evaluated
        if self.training and needs.epoch_length:
            self.progress.fix_epoch_length(needs.epoch_length)

    def _view_for(self, member: Member) -> LoopView:
        is_fit = self.training and self.model is not None
        return LoopView(
            model=self.model,
            training=self.training,
            has_another_model=is_fit and member.last_trained not in (None, self.progress),
            is_by_hand=not (self.call.is_found and self.watch.has_list),
            validation_freq=self.call.validation_freq,
            progress=self.progress,
            meter=self._meter,
            keys=self.keys,
            time_spent=self.time_spent,
            notices=self.notices,
            _state=self.state,
        )

    def _begin_without_the_hook(self) -> None:
        """A loop written by hand may leave out `on_epoch_begin`."""
        self.begin_epoch(0)
        self.after_all_began_epoch()

    def _prepare_to_run_ahead(self) -> None:
        if self.call.why_cannot_steer is None:
            self._run_ahead = self.rules.new_run_ahead(self.model)

        def catch_up() -> None:
            with open_loops.aborting_on_error(self.model):
                self.catch_up()

        if self._run_ahead is not None:
            after_each_loop(self.model, catch_up, self._until_close.enter_context(Patches()))

    def _count(self, execution: Execution) -> None:
        self.state.count(execution)
        self.time_spent.count(execution)

    def _tell_of_execution(self, logs: Logs) -> None:
        for member in self.members:
            member.after_execution(self.state.execution, logs)
        if self.state.is_open:
            self.after_all_saw_execution(logs)
