"""`Run`: the order in which a call to `fit` opens, resumes, validates, saves, stops and closes."""

from __future__ import annotations

import functools
import signal
import time
from typing import Any, Sequence

from ..callback import Controller
from ..checkpoint.callback_states import HistoryLog
from ..checkpoint.script_state import ScriptState
from ..compat.fit_loop import is_validated
from ..core.closing import close_all
from ..core.datasets import split_key
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.messages import logger
from ..core.schedule import Schedule
from ..core.signals import error_for
from ..loop.data_position import DataPosition
from ..loop.loop import Loop
from ..scores.scorer import Scorer
from ..spikes.guard import Guard
from ..validation.recording import name_evaluated_data
from .early_stops import EarlyStops
from .identity import Identity
from .notifier import Notifier
from .profiler import Profiler
from .record import RunRecord
from .requests import STOPPED, Requests
from .resume import Resumer
from .saver import RunSaver
from .signals import StopSignals
from .validation_sets import ValidationSets
from .validator import Pause, Validator, validate_inside_epoch
from .waiting import StopWhileWaiting
from .watchdog import Watchdog
from .workers import Workers


class Run(Controller):
    """Steers a call to `fit`. The run acts after every other callback has had a hook.

    Every worker runs the same methods, so that all of them make the same collectives in the same
    order. In a call to `evaluate` the run only names the data.

    Args:
        identity: Describes each call to `fit`, and finds out which of the run's calls it is.
        record: Opens the run directory, keeps its summary, and closes it.
        workers: Makes the workers agree on what to do.
        signals: Notes a stop signal.
        watchdog: Notices a stall, or a worker that does not answer.
        notifier: Sends word of a stall, and of the run's end.
        profiler: Traces a window of steps.
        requests: Takes and answers what `fitrig request` asks for.
        guard: Acts on a loss that spikes or is not finite.
        schedule: Says when a checkpoint or a validation is due.
        saver: Writes the checkpoints, and passes each to `scorer`.
        scorer: Records the checkpoints' scores, and applies retention.
        sets: The data sets that `fit` validates on, beside its own.
        resumer: Restores a checkpoint; None if the run must be new.
        validator: Scores each saved checkpoint; None if `fit` does the validating.
    """

    def __init__(
        self,
        identity: Identity,
        record: RunRecord,
        workers: Workers,
        signals: StopSignals,
        watchdog: Watchdog,
        notifier: Notifier,
        profiler: Profiler,
        requests: Requests,
        guard: Guard,
        schedule: Schedule,
        saver: RunSaver,
        scorer: Scorer,
        sets: ValidationSets,
        resumer: Resumer | None,
        validator: Validator | None,
    ) -> None:
        super().__init__()
        self._identity, self.record, self.saver = identity, record, saver
        self._workers, self._signals, self._guard = workers, signals, guard
        self._schedule, self._scorer, self._sets = schedule, scorer, sets
        self._resumer, self._validator, self._requests = resumer, validator, requests
        self._watchdog, self._notifier, self._profiler = watchdog, notifier, profiler
        self._data: Any = None
        self._while_waiting: Any = None
        self._is_saving = self._must_validate = False
        self._agreed_signal: int | None = None

    def before_begin(self, loop: Loop) -> None:
        """Open the run, before the sinks need its folder."""
        self._loop, self._data, self._is_saving = loop, None, False
        if not loop.training:
            name_evaluated_data(loop, self.record.directory)
            return
        self._scorer.monitor.begin(loop.model, loop.notices)
        self._sets.check(loop)
        self._workers.join(loop)
        self._watchdog.start(loop)
        identity, stops = self._identity, EarlyStops(loop.callbacks, loop.model)
        data = self._data = DataPosition(loop, on_resumed=self._finish_validation)
        identity.begin(loop, self._view.has_another_model)
        if self._resumer is not None:
            self._resumer.check(loop, data, identity, stops)  # A refusal comes before any write.
        self.record.open(loop, identity)
        if loop.state.cluster.is_chief:
            self._notifier.begin()
        identity.accept()
        self._begin_schedule()
        self._guard.begin(loop, data, self.saver.save_and_wait)
        self._begin_scoring()
        directory, number = self.record.directory, loop.state.fit_number
        self._history = HistoryLog(directory, number, identity.parts_to_log)
        self.saver.begin_run(loop, data, self._history, stops)
        self._is_saving, self._validated_step, self._agreed_signal = True, -1, None
        self._while_waiting = StopWhileWaiting(loop, data, self.saver.save_and_wait)
        self._signals.install(loop, self._while_waiting)

    def begin(self) -> None:
        """Resume, now that the other callbacks have reset their state."""
        if not self._loop.training:
            return
        script = ScriptState(self._loop, self._identity.calls.script)
        self.saver.follow(script)
        if self._resumer is None:
            return
        started, check_for_signal = time.perf_counter(), self._stop_if_alone_and_signalled
        if resumed := self._resumer.resume(self._history, script, check_for_signal):
            if resumed.position is not None:
                self.saver.resumed_from(resumed.path, resumed.position)
            if self._view.cluster.is_chief:
                self._scorer.catch_up(resumed.metadata, resumed.call_ends)
            self._loop.time_spent.add("restarts", time.perf_counter() - started)
            self._validate_checkpoints()  # A kill may have come between a save and its validation.

    def before_training(self) -> None:
        self.record.before_training()
        self._schedule.start(self._loop.state.epoch_is_trained)
        self.saver.before_training()
        if self._resumer is not None:
            self._resumer.before_training()
        self._notifier.before_training()
        self._watchdog.expect_steps(self._while_waiting.save_for_a_stall)
        self._profiler.begin(self._loop)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        loop = self._loop
        self._data.after_execution()
        self.record.update()
        if self._resumer is not None:
            self._resumer.after_execution(execution, logs)
        self._guard.check(execution)  # A step that has diverged is never saved.
        if self._guard.divergence.has_ended_training:
            return
        self._schedule.count_execution()
        if self._view.cluster.is_chief and (actions := self._requests.take(loop.progress.step)):
            self._schedule.request(actions)
        self._agree()
        if loop.is_behind:  # The model is at a later step. `can_wait` ends that soon.
            return
        self._profiler.stop_if_due()
        self._validate_if_due()
        self.saver.prepare()
        due, ends_epoch = self._schedule.due, loop.state.epoch_is_trained
        if due.save and not ends_epoch:  # An epoch's last step is saved with the epoch's score.
            self.saver.save()
        elif due.roll and not ends_epoch:
            self.saver.save_rolling()
        # With no validation the epoch ends at once, and Keras 2.6 can resume from nowhere else.
        if not (ends_epoch and loop.call.has_validation_data is False):
            self._stop_if_signalled()
        self._validate_new_checkpoint()
        if not ends_epoch:
            self._profile_if_due()

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        if self._loop.training:
            self._after_test_batch()

    def after_epoch(self, logs: Logs) -> None:
        self._data.after_epoch()
        if self._guard.divergence.has_ended_training:
            return
        if self._schedule.due.validate:
            self._answer_validation(logs)
        self._schedule.count_epoch()
        self._scorer.check_epoch(logs)
        self._save_if_among_the_best(logs)
        self._agree()
        # Where the epoch's length was unknown, its last step has been saved as any other step.
        replaces = self.saver.saved_step == self._loop.progress.step
        is_needed = self._loop.state.is_last_epoch or self._resumes_only_between_epochs
        if self._schedule.due.save or replaces or is_needed:
            self.saver.save()
        self._stop_if_signalled()
        self._validate_new_checkpoint()
        if not self._loop.state.is_last_epoch:
            self._profile_if_due()

    def before_end(self, error: BaseException | None) -> None:
        """Finish saving, before the sinks write what is left in their windows."""
        self._watchdog.expect_steps(None)
        if self._is_saving:
            self._profiler.end(error)
            divergence = self._guard.divergence
            is_cut_short = error is None and divergence.has_ended_training
            self.saver.finish(divergence.error if is_cut_short else error)
            self._scorer.end(error)

    def end(self, error: BaseException | None) -> None:
        if self._loop.training:
            close_all(
                error,
                self._signals.raise_if_received,
                self._let_go_of_the_call,
                lambda error: self._requests.end(),
                self._close_the_record,
                self._remember_the_call,
                self._workers.leave,
                self._watchdog.stop,
                self._signals.remove,  # Last, so that a signal cannot cut the last upload short.
            )

    def before_validation(self) -> None:
        self.saver.free_device_memory()

    def can_wait(self, step: int) -> bool:
        is_idle = self._signals.received is None and self._profiler.can_wait(step)
        return is_idle and self._schedule.can_wait(step)

    def next_step(self) -> int | None:
        """Return the step at which a pacer must end an execution."""
        steps = self._schedule.next_step(), self._profiler.next_step()
        return min((step for step in steps if step is not None), default=None)

    def parts_with_state(self) -> Sequence[Any]:
        return self.record, self._guard, self._schedule

    @property
    def _resumes_only_between_epochs(self) -> bool:
        return self._resumer is not None and self._data.why_unsupported is not None

    def _begin_schedule(self) -> None:
        """Refuse periods that cannot be followed, and warn of what this Keras cannot do."""
        loop, schedule, reason = self._loop, self._schedule, self._data.why_unsupported
        schedule.begin(loop.progress, can_act_inside_epochs=reason is None)
        schedule.check()
        if schedule.validates and loop.call.has_validation_data is False and not self._sets:
            raise BadInputError(
                "validate_every is set, but `fit` has neither validation_data nor validation_split."
            )
        if reason is None:
            self._data.validation.is_due = lambda: schedule.due.validate
        has_data = loop.call.has_validation_data is not False or self._sets
        cannot = reason if has_data else "`fit` has no validation data"
        self._requests.begin({"validate": cannot if self._validator is None else None})
        lost = []
        if self._resumes_only_between_epochs and self._view.is_first_fit:
            lost.append("this run can resume only from an epoch's end, where it now always saves")
        if schedule.validates and reason is not None:
            lost.append("validate_every is ignored")
        if lost:
            loop.notices.warn(reason, f"{', and '.join(lost)}, because {reason}.")

    def _begin_scoring(self) -> None:
        loop, carried = self._loop, self._identity.calls.carried
        monitor, may_validate = self._scorer.monitor, loop.call.has_validation_data is not False
        has_data = may_validate or not monitor.is_validated or monitor.dataset in self._sets.data
        self._scorer.begin(self._view.is_first_fit, has_data, self._identity.data_ids)
        loop.keys.datasets += self._sets.data
        loop.watch.before_epoch_end = self._validate_sets_at_epoch_end
        if self._identity.is_new_list and "scores" in carried:
            self._scorer.carry_on(carried["scores"])

    def _close_the_record(self, error: BaseException | None) -> None:
        self.record.close(error, self._guard.divergence.error if self._is_saving else None)

    def _remember_the_call(self, error: BaseException | None) -> None:
        if self._is_saving:
            self._identity.calls.carried["scores"] = self._scorer.memory()
        self._identity.end(
            error, has_checkpoint=self._is_saving and self.saver.saved_step is not None
        )

    def _agree(self) -> None:
        """Raise if a write has failed, and settle with the other workers what is due."""
        schedule, saver = self._schedule, self.saver
        if self._view.cluster.size == 1:
            saver.poll()
        elif not self._loop.is_behind:
            check = saver.wait if schedule.due.save or schedule.due.roll else saver.poll
            agreed = self._workers.agree(schedule.due, self._signals.received, check)
            schedule.due, self._agreed_signal = agreed

    def _profile_if_due(self) -> None:
        if self._schedule.due.profile:
            self._schedule.due = self._schedule.due._replace(profile=False)
            self._profiler.request()
        self._profiler.start_if_due()

    def _validate_if_due(self) -> bool:
        state, schedule = self._loop.state, self._schedule
        if schedule.due.validate and self._validator is not None:  # It scores checkpoints.
            schedule.due = schedule.due._replace(save=True, validate=False)
            self._must_validate = True
        # At an epoch's last step, and after `stop_training`, Keras itself validates next.
        if not self._schedule.due.validate or state.epoch_is_trained or state.is_stopped:
            return False
        logs = validate_inside_epoch(self._loop, self._data.validation, self._validate_sets)
        self._scorer.monitor.check_validation(logs)
        self._schedule.note_validation()
        self._answer_validation(logs)
        self._save_if_among_the_best(logs)
        return True

    def _answer_validation(self, logs: Logs) -> None:
        results = {k: v for k, v in logs.items() if split_key(k, self._sets.data)[0] is not None}
        self._requests.done("validate", self._loop.progress.step, results=results)

    def _validate_sets_at_epoch_end(self, logs: Logs) -> None:
        """Add the other sets' results to an epoch's logs, where every callback finds them."""
        loop = self._loop
        if not self._sets or self._guard.divergence.has_ended_training:
            return
        loop.report_the_rest()
        is_due = self._schedule.due.validate
        if is_due or is_validated(loop.state.keras_epoch, loop.call.validation_freq):
            with loop.watch.nested():
                logs.update(self._validate_sets())

    def _validate_sets(self) -> Logs:
        if self._sets:
            self.before_validation()
        return self._sets.evaluate(self._loop, self._data.validation, self._after_test_batch)

    def _after_test_batch(self) -> None:
        self._agree()
        self._stop_if_signalled()

    def _save_if_among_the_best(self, logs: Logs) -> None:
        scorer, step = self._scorer, self._loop.progress.step
        ask = functools.partial(scorer.is_among_the_best, step, logs)
        if scorer.saves_the_best and self._view.cluster.from_chief(ask):
            self._schedule.due = self._schedule.due._replace(save=True)

    def _finish_validation(self) -> None:
        """After a resume, repeat the validation that the stop cut short, and save its score."""
        if self._validate_if_due():
            self.saver.save_again()

    def _validate_new_checkpoint(self) -> None:
        if self.saver.saved_step not in (None, self._validated_step):
            self._validated_step = self.saver.saved_step or 0
            self._validate_checkpoints()

    def _validate_checkpoints(self) -> None:
        loop, validator = self._loop, self._validator
        is_asked_for, self._must_validate = self._must_validate, False
        if validator is None or loop.pacer is None:
            return
        if not (validator.pauses_training or is_asked_for):
            return
        pause = Pause(
            steps_left=loop.params["steps"] * loop.params["epochs"] - loop.progress.step,
            wait_for_checkpoint=self.saver.wait,
            prune=self._scorer.prune_validated,
            signal=lambda: self._signals.received,
            stop_if_signalled=self._stop_if_alone_and_signalled,
        )
        with loop.paused(), loop.time_spent.on("sweep"):
            loop.pacer.is_halted = validator.validate_new(pause)
        self._requests.done("validate", loop.progress.step)

    def _stop_if_alone_and_signalled(self) -> None:
        """Stop in the middle of long work, where other workers could not follow."""
        if self._view.cluster.size == 1:
            self._stop_if_signalled()

    def _stop_if_signalled(self) -> None:
        """Save, and raise `KeyboardInterrupt` or `SystemExit`, so the run does not look finished.

        A request to stop counts as a signal. One that came after the workers last agreed must wait
        until they agree again.
        """
        cluster = self._view.cluster
        number = self._signals.received if cluster.size == 1 else self._agreed_signal
        if number is None and not self._schedule.due.stop:
            return
        self._signals.take_over()
        step = self._loop.progress.step
        if cluster.is_chief:
            name = "a request to stop" if number is None else signal.Signals(number).name
            logger.warning("fitrig: %s received. Saving step %d, then stopping.", name, step)
        cluster.on_all(self.saver.save_and_wait)
        self._requests.done("stop", step)
        cluster.raise_together(SystemExit(STOPPED) if number is None else error_for(number))

    def _let_go_of_the_call(self, error: BaseException | None) -> None:
        if self._resumer is not None:
            self._resumer.end()
        self._guard.end()
        self._while_waiting = None
        if self._data is not None:
            self._data.close()
