"""One call to `fit` or `evaluate`, shared by the fitrig callbacks that take part in it."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from typing import Any, Callable, Mapping, Protocol

from ..backends import device
from ..backends.clusters import cluster_of
from ..backends.logs import epoch_numbers, plain_logs
from ..backends.saved_state import jax_variables
from ..compat import optimizers, poplar
from ..compat.callback_lists import ListWatch
from ..compat.fit_call import FitCall
from ..compat.fit_loop import after_each_loop, set_jax_state
from ..compat.input_errors import InputErrors
from ..compat.patches import Patches
from ..compat.version import BACKEND, steps_per_execution
from ..core.executions import Execution, Logs, is_among
from ..core.messages import Notices, logger
from ..core.output import tolerating_lost_output
from ..core.progress import OWN_LOOP, OwnLoop, Position, Progress
from ..recording.meter import Meter
from . import open_sessions
from .ordering import check_order
from .run_ahead import RunAhead, Screen
from .run_ahead_rules import RunAheadRules
from .time_spent import TimeSpent

_progress: weakref.WeakKeyDictionary[Any, Progress] = weakref.WeakKeyDictionary()


def progress_of(model: Any) -> Progress:
    """Return the model's one Progress."""
    try:
        return _progress.setdefault(model, Progress())
    except TypeError:  # Hooks are being called by hand, with no model.
        return Progress()


class Member(Protocol):
    """What a session needs of a callback. `base.Callback` has it all."""

    params: Any
    provides: Any
    meets_workers: bool

    @property
    def has_own_begin_hook(self) -> bool: ...

    @property
    def has_own_end_hook(self) -> bool: ...

    def before_training(self) -> None: ...

    def can_wait(self, step: int) -> bool: ...

    def after_execution(self, execution: Execution, logs: Logs) -> None: ...

    def after_validation(self, logs: Logs) -> None: ...

    def forget_steps(self) -> None: ...

    def flush(self) -> None: ...

    def end(self, error: BaseException | None) -> None: ...


class Session:
    """One call to `fit` or `evaluate`. It measures each execution once, for all of its callbacks.

    The first member to get a hook is the leader, and passes the hook on to the session.

    Attributes:
        model: The model. Unlike a callback's `model`, reading it does not copy JAX's state back.
        training: Whether this is a call to `fit`.
        members: Its callbacks that are fitrig's.
        cluster: The processes that train the model together.
        has_finished: Whether the call has reached its end, whatever has been raised since.
        execution: The latest execution.
        own_loop: What paces the executions and gives their batches, if Keras does not.
        fit_number: Which call to `fit` of its run this is, from 1.
        keras_epoch: The number that Keras gave the present epoch.
        steps_tested: Batches that this call has evaluated, in all its validations.
        evaluated_steps: Batches of the present evaluation so far.
        validated: The results of a validation inside the epoch, while the model is at its step.
        checkpoint_position: The step and epoch of the weights, where a checkpoint is evaluated.
        checkpoint: That checkpoint, if it is known.
        screen: What sees the steps before the members do. It must be set before the first epoch.
        skipped_in_epoch: How many of the present epoch's batches it has left out.
        last_logs: What the latest execution logged or, once the epoch is closed, the epoch.
    """

    @classmethod
    def join(cls, member: Member, model: Any, training: bool, watch: ListWatch | None) -> Session:
        """Add a callback to the call that is now beginning."""
        others = open_sessions.of_model(model)
        session = next((each for each in others if each._admits(member, training)), None)
        if session is None:
            open_sessions.end_abandoned()
            poplar.refuse_asynchronous_callbacks(model)
            if watch is not None:
                check_order(watch.callbacks)
            session = cls(model, member.params, training, watch)
        session.members.append(member)
        return session

    def __init__(self, model: Any, params: Any, training: bool, watch: ListWatch | None) -> None:
        self.model = model
        self.params = params
        self.training = training
        self.watch = watch
        self.cluster = cluster_of(model)
        self.is_open, self.has_finished = True, False
        self.progress = progress_of(model)
        self.notices = Notices()
        self.time_spent = TimeSpent(watch)
        self._validated_until = 0.0
        self.execution = Execution(0)
        self.fit_number = 1
        self.keras_epoch = 0
        self.own_loop: OwnLoop | None = (params or {}).get(OWN_LOOP)
        self.steps_tested = self.evaluated_steps = 0
        self.checkpoint_position: tuple[int | None, float | None] | None = None
        self.checkpoint: Any = None
        self.validated: Logs = {}
        self.screen: Screen | None = None
        self.skipped_in_epoch = 0
        self.steps_per_execution = steps_per_execution(model)
        most = self.steps_per_execution if self.own_loop is None else self.own_loop.most_steps
        self.train_meter = Meter(model, True, most, self.abort)
        self.test_meter = Meter(model, False, self.steps_per_execution, self.abort)
        if self.own_loop is not None and not training:
            self.test_meter.do_not_record("a sweep runs its steps in a way of its own")
        self.members: list[Member] = []
        self._ended: list[Member] = []
        self._closers: list[Callable[[BaseException | None], None]] = []
        self._lost: dict[str, list[str]] = {}
        self._under_way = False
        self.last_logs: Logs = {}
        self._last_step_keys: set[str] = set()
        self._epoch_is_closed = False
        self._resumed: Position | None = None
        self._rules = RunAheadRules(self)
        self._run_ahead: RunAhead | None = None
        self._patches = Patches()
        self.call = FitCall()
        # Keras's loop reads on until it has had `steps_per_epoch` steps.
        self._skips_shorten = bool(self.own_loop) or not self.call.steps_per_epoch
        meter = self.train_meter if training else self.test_meter
        meter.samples_per_step = poplar.samples_per_step(model, self.call)
        if training:
            self.progress.begin_fit(self.expected_steps)
        else:
            self.test_meter.begin_epoch(self.expected_steps)
        if watch is not None:
            watch.on_error = self.abort
            input_errors = InputErrors(model, self.call, self.abort, device.end_of_data)
            self.at_close(lambda error: input_errors.close())
        self._output = contextlib.ExitStack()
        self._output.enter_context(tolerating_lost_output())
        open_sessions.add(self)

    @property
    def position(self) -> tuple[int | None, float | None]:
        """The step and the epoch that the model's weights have reached."""
        return self.checkpoint_position or (self.progress.step, self.progress.epoch)

    @property
    def steps_trained(self) -> int:
        """Batches that this call has trained on, whether or not the callbacks have heard yet."""
        return self.train_meter.steps_run

    @property
    def is_behind(self) -> bool:
        """Whether training has gone past the callbacks' step, which then cannot be saved."""
        is_late = self._run_ahead is not None and self._run_ahead.is_late
        return is_late or self.train_meter.steps_held > 0

    @property
    def callbacks(self) -> list[Any]:
        """All the callbacks of the call, or only fitrig's if hooks are being called by hand."""
        return list(self.members) if self.watch is None else self.watch.callbacks

    @property
    def expected_steps(self) -> int | None:
        """How many steps the present epoch will have, if that is known."""
        steps = (self.params or {}).get("steps")
        if not steps or steps < 0:
            return None
        return int(steps) - (self.skipped_in_epoch if self._skips_shorten else 0)

    @property
    def epoch_is_trained(self) -> bool:
        """Whether the present epoch is known to have no steps left."""
        expected = self.expected_steps
        return expected is not None and self.train_meter.steps_in_epoch >= expected

    @property
    def is_ending(self) -> bool:
        """Whether no epoch will follow the present one."""
        epochs = (self.params or {}).get("epochs", math.inf)
        return self._is_stopped or bool(self.keras_epoch + 1 >= epochs)

    @property
    def has_stopped_early(self) -> bool:
        """Whether a callback has ended training with steps left, here or before a resume."""
        if self.own_loop is not None and self.own_loop.halted:  # Whoever did that says why.
            return False
        at = self._resumed or self.loop_position()  # With the former, no epoch has begun.
        has_epochs_left = at.epoch + 1 < (self.params or {}).get("epochs", math.inf)
        return at.stopped and (has_epochs_left or at.steps < (self.expected_steps or math.inf))

    def loop_position(self) -> Position:
        steps, closed = self.train_meter.steps_in_epoch, self._epoch_is_closed
        if closed:
            numbers = epoch_numbers(self.last_logs)
        else:
            numbers = plain_logs((self.watch and self.watch.step_logs) or self.last_logs)
        skipped = self.skipped_in_epoch
        return Position(self.keras_epoch, steps, closed, self._is_stopped, numbers, skipped)

    def resume_at(self, position: Position, progress: Mapping[str, Any]) -> None:
        self.progress.set_state(progress)
        self._resumed, self.last_logs = position, position.logs

    def count_skip(self, step: int) -> None:
        """Note that the batch which would have been this step is left out."""
        self.skipped_in_epoch += 1
        if self._skips_shorten:
            self.progress.count_skip(step)

    def forget_steps(self) -> None:
        for member in self.members:
            member.forget_steps()

    def may_change_model_at(self, step: int) -> bool:
        """Return whether a callback may do that between this step and the next."""
        return self._rules.has_batch_hooks or not all(each.can_wait(step) for each in self.members)

    def added_to_epoch(self, logs: Logs) -> set[str]:
        """Return the keys that callbacks other than fitrig's have added to an epoch's logs."""
        known = self._last_step_keys if self.watch is None else self.watch.epoch_keys
        provided = {key for member in self.members for key in member.provides}
        return {key for key in logs.keys() - known if not is_among(key, provided)}

    def after_hook(self, action: Callable[[], Any], first: bool = False) -> None:
        """Act once the present hook has been through every callback, the user's too.

        Actions run in the order in which they were asked for, except those that ask to be `first`.
        """
        if self.watch is None:
            action()
        elif self.is_open:
            self.watch.afterwards.insert(0 if first else len(self.watch.afterwards), action)

    def warn_of_loss(self, what: str, why: str) -> None:
        """Say that something cannot be done in this call. Those with one cause share a warning."""

        def warn() -> None:
            if lost := self._lost.pop(why, None):
                self.notices.warn(why, f"{', and '.join(lost)}, because {why}.")

        self._lost.setdefault(why, []).append(what)
        self.after_hook(warn)

    def keep_quiet(self) -> None:
        """Leave it to the chief to warn, and to draw Keras's progress bar."""
        self.notices.is_quiet = True
        if self.watch is not None:
            self.watch.hide_progress_bar()

    def flush_logs(self) -> None:
        for member in self.members:
            member.flush()

    def is_led_by(self, member: Member) -> bool:
        return self.members[0] is member

    def callback_before(self, member: Member) -> Any:
        """Return the callback that stands just before a member in its list, if that is known."""
        callbacks = [] if self.watch is None else self.callbacks
        return next((a for a, b in zip(callbacks, callbacks[1:]) if b is member), None)

    def at_close(self, closer: Callable[[BaseException | None], None], last: bool = False) -> None:
        """Call `closer` with the error, if any, once every member has ended.

        The latest to be added is called first, except for one that asks to be `last`.
        """
        self._closers.insert(0 if last else len(self._closers), closer)

    def is_between_steps(self, is_validating: bool) -> bool:
        """Given that the loop waits for a batch, return whether its last step can be saved."""
        meter = self.test_meter if is_validating else self.train_meter
        if self.watch is None or self.cluster.size > 1 or (self.screen and self.is_behind):
            return False
        if meter.arguments is None or meter.probe is None:
            return BACKEND == "torch"  # It reads before an execution's begin hook.
        # What a begin hook has done for the coming step would be done again after a resume.
        has_begun = not is_validating and self._rules.has_begin_hooks
        return not has_begun and not meter.probe.may_have_changed_state

    def catch_up_while_waiting(self) -> None:
        """While the loop waits for a batch, bring callbacks and variables to its last step."""
        arguments = self.train_meter.arguments
        if BACKEND == "jax" and arguments is not None:  # The loop has emptied the variables.
            set_jax_state(self.model, jax_variables(self.model), arguments[0])
        if self._run_ahead is not None and self.watch is not None:
            self._run_ahead.catch_up(self.watch.end_execution)

    def restart_progress(self) -> None:
        self.progress.restart()
        self.progress.begin_fit(self.expected_steps)

    def begin_epoch(self, epoch: int) -> None:
        resumed, self._resumed = self._resumed, None
        start = resumed if resumed is not None and resumed.epoch == epoch else Position()
        self.skipped_in_epoch = start.skipped
        self.keras_epoch, self._epoch_is_closed = epoch, False
        self.train_meter.begin_epoch(self.expected_steps, start.steps)
        if not self._under_way:
            self._prepare_to_run_ahead()
        if self._run_ahead is not None:
            self._run_ahead.begin_epoch(self._rules.allow_epoch())
        if self.screen is not None:
            self.screen.begin_epoch()
        if not self._under_way:
            self._under_way = True
            if epoch > (0 if resumed is None else resumed.epoch + 1):
                taken = optimizers.steps_taken(getattr(self.model, "optimizer", None))
                self.progress.skip_to_epoch(epoch, steps_if_unknown=taken)
            for member in self.members:
                member.before_training()

    def begin_execution(self) -> None:
        if not self._under_way:
            self.begin_epoch(0)
        # On PyTorch, Keras reads the batches itself, between one execution's hooks and the next's.
        watch = self.watch if BACKEND == "torch" else None
        self.train_meter.begin_execution(None if watch is None else watch.gap_seconds)

    def end_execution(self, batch: int, logs: Logs) -> None:
        if not self._under_way:
            self.begin_epoch(0)
        execution = self.train_meter.end_execution(batch, logs)
        self.last_logs = dict(logs)
        self._count(execution)

    def end_epoch(self, logs: Logs) -> None:
        self._report_unreported()
        self._last_step_keys = set(self.last_logs)
        self.last_logs, self._epoch_is_closed = logs, True
        self.progress.end_epoch(stopped=self._is_stopped)

    def begin_validation(self) -> None:
        self._report_unreported()
        self.evaluated_steps, self._validated_until = 0, time.perf_counter()
        self.test_meter.begin_epoch(None)

    def end_validation(self, logs: Logs) -> None:
        """Give the members the results of a validation inside an epoch."""
        for member in self.members:
            member.after_validation(logs)
        self.validated = epoch_numbers(logs)

    def begin_test_execution(self) -> None:
        self._under_way = True
        self.test_meter.begin_execution()

    def end_test_execution(self, batch: int, logs: Logs) -> None:
        self._under_way = True
        self.execution = self.test_meter.end_execution(batch, logs)
        self.evaluated_steps += self.execution.steps
        self.steps_tested += self.execution.steps
        before, self._validated_until = self._validated_until, time.perf_counter()
        if self.training:
            self.time_spent.add("validation", self._validated_until - before)

    def leave(self, member: Member) -> None:
        """End a member's part. The last to leave closes the session."""
        self._ended.append(member)
        member.end(None)
        if len(self._ended) == len(self.members):
            self.has_finished = True
            self.after_hook(lambda: self._close(None))

    def abort(self, error: BaseException) -> None:
        """End everything after an exception, which stays the one that the user sees."""
        if not self.is_open:
            return
        self.is_open = False
        if self._run_ahead is not None:
            self._run_ahead.screen = None
        _quietly(error, self._report_unreported)
        _quietly(error, self.test_meter.unreported, {})
        for member in self.members:
            if not any(member is ended for ended in self._ended):
                _quietly(error, member.end, error)
        self._close(error)

    @property
    def _is_stopped(self) -> bool:
        return getattr(self.model, "stop_training", False) is True

    def _admits(self, member: Member, training: bool) -> bool:
        return (
            member.params == self.params  # A loop written by hand may give each its own dict.
            and training == self.training
            and self.call.thread == threading.get_ident()
            and not self._under_way
            and not any(member is other for other in self.members)
        )

    def _count(self, execution: Execution) -> None:
        self.execution, self.validated = execution, {}
        self.progress.advance(execution.steps, execution.seconds)
        self.time_spent.count(execution)

    def _prepare_to_run_ahead(self) -> None:
        watch, run_ahead = self.watch, self._rules.new_run_ahead()
        if run_ahead is None or watch is None:
            return
        self._run_ahead = run_ahead

        def catch_up() -> None:
            with open_sessions.aborting_on_error(self.model):
                run_ahead.catch_up(watch.end_execution)

        after_each_loop(self.model, catch_up, self._patches)

    def _report_to_members(self, batch: int, logs: Logs) -> None:
        logs = dict(sorted(plain_logs(logs).items()))
        self.end_execution(batch, logs)
        self._tell_members(logs)

    def _tell_members(self, logs: Logs) -> None:
        for member in self.members:
            member.after_execution(self.execution, logs)

    def _report_unreported(self) -> None:
        # After an error, the other workers would not come to combine what was held.
        if self._run_ahead is not None and (self.is_open or self.cluster.size == 1):
            self._run_ahead.catch_up(self._report_to_members)
        logs: Logs = {}
        execution = self.train_meter.unreported(logs)
        if execution is not None:
            self._count(execution)
            self._tell_members(logs)

    def _close(self, error: BaseException | None) -> None:
        while self._closers:
            closer = self._closers.pop()
            if error is None:
                closer(None)
            else:
                _quietly(error, closer, error)
        self.is_open = False
        self._patches.undo()
        self._output.close()
        self.call.release()
        open_sessions.discard(self)


def _quietly(first: BaseException, action: Callable[..., Any], *args: Any) -> None:
    try:
        action(*args)
    except (Exception, SystemExit) as error:
        if repr(error) != repr(first):
            logger.warning("fitrig: while cleaning up after an error: %r", error)
