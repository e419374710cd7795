"""The bases of fitrig's own callbacks and sinks. Users' derive from those in `extension.py`."""

from __future__ import annotations

import abc
from typing import Any, Collection, Sequence

from .backends.clusters import cluster_of
from .compat.callback_lists import HOOKS, ListWatch, has_own_hook
from .compat.fit_call import calling_list
from .compat.patches import Patches
from .compat.version import keras
from .core.executions import Execution, Logs
from .core.periods import Period, PeriodLike
from .core.progress import Progress
from .core.rows import Row, RowCutter, writable
from .session.ordering import EVERY_KEY
from .session.session import Session

# These describe all evaluations so far, not one, so they never take the `val_` prefix.
TARGET_RESULTS = ("optimization_metric", "epoch_to_target")


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """The base of fitrig's callbacks. Override `begin`, `after_execution` and so on, not `on_*`.

    Attributes:
        provides: The keys that it puts in the logs, or changes there.
        requires: The keys that it reads. It must stand after whatever provides them.
        on_progress_bar: Whether Keras's progress bar shows the keys that it provides.
        provides_metrics: Whether they tell how good the model is, and so enter validation.jsonl.
        chief_only: Whether it does nothing on any worker but the chief.
        meets_workers: Whether it exchanges anything with the other workers after an execution.
        has_another_model: In `begin`, whether its last `fit` trained another model than this one.
    """

    provides: Collection[str] = ()
    requires: Sequence[str] = ()
    on_progress_bar = provides_metrics = False
    chief_only = meets_workers = False

    def __init__(self) -> None:
        super().__init__()
        self.params: Any = None
        self._raw_model: Any = None
        self._watch: ListWatch | None = None
        self._session: Session | None = None
        self._leads = False
        self.is_idle = self.has_another_model = False
        self._trained: Progress | None = None
        self._idle_hooks = Patches()

    @property
    def session(self) -> Session:
        """The present call to `fit` or `evaluate`."""
        assert self._session is not None
        return self._session

    @property
    def has_own_begin_hook(self) -> bool:
        """Whether a subclass overrides Keras's hook, and so may change the model at any step."""
        return not self.is_idle and has_own_hook(self, Callback, "on_train_batch_begin")

    @property
    def has_own_end_hook(self) -> bool:
        """Whether a subclass overrides Keras's hook, and so expects it after each execution."""
        return has_own_hook(self, Callback, "on_train_batch_end")

    def begin(self) -> None:
        """A call to `fit` or `evaluate` begins. Validation inside `fit` is not such a call."""

    def before_training(self) -> None:
        """The first step is next, and progress has taken `initial_epoch` into account."""

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        """A training execution has ended, and progress has counted it.

        It may stand for several, and the model may have trained on since: see `can_wait`.
        """

    def can_wait(self, step: int) -> bool:
        """Return whether it may hear of the execution that ends at this step later, among others.

        If not, `after_execution` is called for it at once, while the model is still at that step.
        """
        return True

    def before_validation(self) -> None:
        """Validation inside `fit` begins, at an epoch's end or before it."""

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        """An execution of an evaluation, or of validation inside `fit`, has ended."""

    def after_validation(self, logs: Logs) -> None:
        """A validation before the epoch's end has its results, whose keys begin with `val_`."""

    def after_epoch(self, logs: Logs) -> None:
        """An epoch and its validation have ended. These logs enter `History`."""

    def after_evaluation(self, logs: Logs) -> None:
        """A call to `evaluate` has its final values. Changes to batch logs are not in them."""

    def forget_steps(self) -> None:
        """The steps since the last `after_execution` are taken back. Drop what they have sent."""

    def on_incident(self, incident: Logs) -> None:
        """A row has been added to incidents.jsonl. Only the chief is told."""

    def flush(self) -> None:
        """A checkpoint is about to be taken, so whatever has been logged must be written."""

    def end(self, error: BaseException | None) -> None:
        """The call is over, with this exception or without one."""

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._raw_model = model
        self._watch = ListWatch.of(calling_list())
        self.is_idle = self.chief_only and not cluster_of(model).is_chief
        self._idle_hooks.undo()
        for name in HOOKS if self.is_idle else ():
            self._idle_hooks.set(self, name, lambda *arguments, **named: None)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._join(training=True)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        session = self._current(training=True)
        if self._leads:
            session.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._leads or self._session is None:
            self._current(training=True).begin_execution()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        session, logs = self._session, {} if logs is None else logs
        if session is None or not session.is_open:  # `_current`, spared a call on the hot path.
            session = self._join(training=True)
        if self._leads:
            session.end_execution(batch, logs)
        self.after_execution(session.execution, logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        session, logs = self._current(training=True), {} if logs is None else logs
        if self._leads:
            session.end_epoch(logs)
        self.after_epoch(logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._session is not None and self._session.is_open:
            self._session.leave(self)

    def on_test_begin(self, logs: Logs | None = None) -> None:
        session = self._session if self._session is not None and self._session.is_open else None
        if session is None or not session.training or session.call.has_returned:
            self._join(training=False)
            return
        if self._leads:
            session.begin_validation()
        self.before_validation()

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._leads or self._session is None:
            self._current(training=False).begin_test_execution()

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        session, logs = self._current(training=False), {} if logs is None else logs
        if self._leads:
            session.end_test_execution(batch, logs)
        self.after_test_execution(session.execution, logs)

    def on_test_end(self, logs: Logs | None = None) -> None:
        session = self._current(training=False)
        if not session.training:
            self.after_evaluation({} if logs is None else logs)
            session.leave(self)

    def _current(self, training: bool) -> Session:
        session = self._session
        # A loop written by hand may leave out the begin hook.
        return session if session is not None and session.is_open else self._join(training)

    def _join(self, training: bool) -> Session:
        if self._session is not None:
            self._session.abort(RuntimeError("The callback was given to another call."))
        session = self._session = Session.join(self, self._raw_model, training, self._watch)
        self._leads = session.is_led_by(self)
        if self._watch is not None and not self.on_progress_bar:
            self._watch.hidden_keys.update(set(self.provides) - set(self.requires))
        is_fit = training and session.model is not None
        self.has_another_model = is_fit and self._trained not in (None, session.progress)
        self.begin()
        if is_fit:
            self._trained = session.progress  # It stands for the model, and does not keep it alive.
        return session


def measured_keys(callbacks: Sequence[Any]) -> set[str]:
    """Return the keys that measure the run and not the model, such as `throughput`."""
    measuring = (e for e in callbacks if isinstance(e, Callback) and not e.provides_metrics)
    return {key for each in measuring for key in set(each.provides) - set(each.requires)}


class Sink(Callback, abc.ABC):
    """Writes a row for each window, one for what is left at the end, and one for each validation.

    What a user's callback adds to the logs at an epoch's end goes in the validation's row or, if
    that callback stands after the sink, in a row of its own.

    Args:
        log_period: Steps in a window, or a period such as `"1ep"` or `"30s"`. With 0, training
            gives no rows.

    Attributes:
        evaluation_prefix: What to put before the keys of a call to `evaluate`.
    """

    requires = (EVERY_KEY,)
    evaluation_prefix = ""

    _cutter: RowCutter

    def __init__(self, log_period: PeriodLike) -> None:
        super().__init__()
        self.log_period = log_period
        self._period = Period.parse(log_period, "The log period")
        self._cuts = False

    @abc.abstractmethod
    def write(self, rows: list[Row]) -> None:
        """Send rows to wherever this sink keeps them."""

    def pass_on(self, rows: list[Row]) -> None:
        """Take rows that another process has made, outside any call. Only dashboards want them."""

    def begin(self) -> None:
        # Neighbours with one period share their rows: the work is done once, and a period in
        # seconds cannot cut them differently.
        before = self.session.callback_before(self)
        if isinstance(before, Sink) and before._period == self._period:
            self._cutter, self._cuts = before._cutter, False
        else:
            self._cutter, self._cuts = RowCutter(self._period, self.session.progress), True
        if self.session.training:
            self._cutter.trigger.check(self.session.progress)

    def before_training(self) -> None:
        self._cutter.trigger.start(self.session.progress)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self._cuts:
            self._cutter.add(execution, logs)
        if self._cutter.rows:
            self.write(self._cutter.rows)

    def after_validation(self, logs: Logs) -> None:
        progress = self.session.progress
        self.write([Row(progress.step, progress.epoch, writable(logs), training=False)])
        self.flush()

    def after_epoch(self, logs: Logs) -> None:
        self._flush(only_if_due=True)  # The epoch's length may only now be known.
        written = self._write_epoch(logs, set())
        # A checkpoint of this epoch must find the row written.
        self.session.after_hook(lambda: self._write_epoch(logs, written), first=True)

    def after_evaluation(self, logs: Logs) -> None:
        step, epoch = self.session.position
        values = {
            key if key in TARGET_RESULTS else self.evaluation_prefix + key: value
            for key, value in writable(logs).items()
        }
        self.write([Row(step, logs.get("epoch", epoch), values, training=False)])

    def end(self, error: BaseException | None) -> None:
        self._flush(only_if_due=False)

    def get_state(self) -> Any:
        return self._cutter.window.get_state()

    def set_state(self, state: Any) -> None:
        self._cutter.window.set_state(state)

    def _write_epoch(self, logs: Logs, but: set[str]) -> Any:
        """Write an epoch's values other than its training metrics, and return their keys."""
        progress, added = self.session.progress, self.session.added_to_epoch(logs)
        values = {
            key: value
            for key, value in logs.items()
            if key not in but and (key in added or key in TARGET_RESULTS or key.startswith("val_"))
        }
        if row := writable(values):
            self.write([Row(progress.step, progress.epoch, row, training=False)])
            self.flush()
        return set(values)

    def _flush(self, only_if_due: bool) -> None:
        if self._cuts:
            self._cutter.flush(only_if_due)
        if self._cutter.rows:
            self.write(self._cutter.rows)
